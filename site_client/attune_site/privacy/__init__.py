"""Filters on all outgoing data."""
