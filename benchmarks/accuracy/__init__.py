"""Plants one known fault in a seeded model and batch, and judges the report with plain PyTorch."""
