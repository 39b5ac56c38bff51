"""The Celery worker: claims a job over HTTP and hands it to the library."""
