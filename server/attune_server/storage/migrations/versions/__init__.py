"""One module for each revision. A revision imports no application code, so it never changes."""
