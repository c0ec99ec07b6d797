"""Feature attribution on tensors."""
