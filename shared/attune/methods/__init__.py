"""Training and adaptation algorithms. They operate on networks and samples, and read no files."""
