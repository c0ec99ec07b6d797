"""Enrollment with, and calls to, the coordinator."""
