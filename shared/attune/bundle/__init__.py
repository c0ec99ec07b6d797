"""The model file format. This package does not import torch."""
