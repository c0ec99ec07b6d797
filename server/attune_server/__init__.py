"""The coordinator: enrolls sites, runs rounds and stores the models."""
