"""Shrinks the batch behind a PyTorch CUDA error."""

__version__ = "0.1.0"
