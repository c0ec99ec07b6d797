"""Message types, signed envelopes and error codes."""
