"""The HTTP service and its job store. Never imports torch, and never unpickles."""
