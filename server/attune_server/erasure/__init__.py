"""Erasure of all that came from a site, and its signed receipt."""
