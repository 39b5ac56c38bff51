"""Confines the engine, which runs uploads, and holds it to its limits. See docs/security.md."""
