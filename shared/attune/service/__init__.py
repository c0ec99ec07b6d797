"""Infrastructure shared by both daemons."""
