"""Reads NAVSIM: OpenScene logs, nuPlan maps and scene filters."""
