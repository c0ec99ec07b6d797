"""Quality control and duplicate detection."""
