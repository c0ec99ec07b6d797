"""Validated records that are stored or sent. This package does not import torch."""
