"""Tensor operations on volumes."""
