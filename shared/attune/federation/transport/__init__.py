"""Transports that deliver signed envelopes."""
