"""Confines the engine, which runs uploads, and holds it to its limits: docs/design/security.md."""
