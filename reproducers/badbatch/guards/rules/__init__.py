"""One short function per operator. Importing this package fills the table."""

from badbatch.guards.rules import indexing, losses

__all__ = ["indexing", "losses"]
