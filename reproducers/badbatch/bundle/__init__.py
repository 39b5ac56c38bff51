"""The model, its batch and its state: loading, running and saving them, and the user's code."""
