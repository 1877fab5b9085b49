"""Reads your own drives from CSV files and images. docs/csv.md describes the layout."""
