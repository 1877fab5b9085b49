"""Draws arrays and figures as pictures, videos, plots and pages."""
