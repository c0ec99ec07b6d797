"""The training loop, data loading and batched inference."""
