"""Service functions that the commands, the Python API and both daemons share."""
