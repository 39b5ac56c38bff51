"""Writes `test_reproducer.py`, which needs torch, pytest and the model's libraries, and not us."""
