"""Runs Triton kernels on the host, with every access checked. Triton itself is optional."""
