"""Withdrawal of the site, erasure of a participant, and retention limits."""
