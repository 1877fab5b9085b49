"""Trains the compact planners to imitate the expert."""
