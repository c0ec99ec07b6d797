"""Readers for participant tables."""
