"""The user's own code: making it importable, and taking from a script only what is needed."""
