"""Round scheduling, dispatch and head refits."""
