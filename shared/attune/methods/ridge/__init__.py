"""Closed-form training of linear heads that are insensitive to simulated changes of scanner."""
