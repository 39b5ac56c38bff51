"""Says what an error log means. Nothing here imports torch, so the answer comes at once."""
