"""Accuracy across three real scanners: `python -m benchmarks.real_scanners --help`."""
