"""Site enrollment and shared evaluations."""
