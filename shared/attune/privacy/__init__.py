"""Participant-level differential privacy. This package does not import torch."""
