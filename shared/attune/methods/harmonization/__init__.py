"""Estimation of the scanner correction."""
