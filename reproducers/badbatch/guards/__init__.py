"""Checks a kernel's preconditions before it launches."""
