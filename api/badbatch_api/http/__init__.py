"""The service as HTTP: routes for users and for workers, and what they share."""
