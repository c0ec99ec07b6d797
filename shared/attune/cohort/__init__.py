"""Scans and a participant table, read into one validated cohort."""
