"""Readers that turn data sets into stores."""
