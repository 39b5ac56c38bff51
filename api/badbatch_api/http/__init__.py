"""The FastAPI application: its routes for users and for workers, and its middleware."""
