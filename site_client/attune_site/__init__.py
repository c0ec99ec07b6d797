"""The site client: adapts models on local scans and filters all outgoing data."""
