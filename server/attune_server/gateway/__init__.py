"""The HTTPS endpoint that sites connect to."""
