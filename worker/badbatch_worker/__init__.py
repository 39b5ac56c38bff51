"""The Celery worker: claims a job over HTTP, and runs it in a sandboxed engine."""
