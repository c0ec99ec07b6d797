"""Baseline methods and their comparison with the default."""
