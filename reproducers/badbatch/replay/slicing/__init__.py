"""Shrinks the model: from all the operators that ran, to a few lines that fail in the same way."""
