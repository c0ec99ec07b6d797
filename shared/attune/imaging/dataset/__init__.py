"""Preprocessed cohorts: building, caching and exporting them."""
