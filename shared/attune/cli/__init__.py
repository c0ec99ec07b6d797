"""Code shared by both command-line programs, and the commands that need no daemon."""
