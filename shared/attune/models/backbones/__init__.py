"""Built-in encoder architectures."""
