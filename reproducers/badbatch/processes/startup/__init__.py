"""The folder that `bootstrap` puts on PYTHONPATH. It holds only what Python runs as it starts."""
