"""Keeps what a running step needs to be replayed, and writes it as a bundle when the step fails."""
