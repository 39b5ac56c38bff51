"""Starts child processes behind the limits that the kernel enforces."""
