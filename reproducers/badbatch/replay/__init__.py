"""Runs one trial in a child process, and replaces that child when it may be spoiled."""
