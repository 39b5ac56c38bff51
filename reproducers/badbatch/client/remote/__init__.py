"""Runs a job on a service, over its HTTP API. Nothing here imports torch or unpickles."""
