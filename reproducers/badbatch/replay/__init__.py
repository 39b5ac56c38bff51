"""Runs one trial in a child process, and replaces that child when it can no longer be trusted."""
