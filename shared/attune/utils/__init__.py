"""General-purpose utilities with no knowledge of scans, models or rounds."""
