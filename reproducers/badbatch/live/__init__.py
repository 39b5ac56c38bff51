"""The code that runs inside the user's own process: capturing a failing step, and scanning."""
