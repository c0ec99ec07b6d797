"""Simulated cohorts, diseases and scanners."""
