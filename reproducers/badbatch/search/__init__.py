"""Delta debugging over the indices of several axes. It knows nothing of tensors."""
