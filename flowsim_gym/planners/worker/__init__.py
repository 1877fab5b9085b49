"""Planners that run in another Python environment."""
