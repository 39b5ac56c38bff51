"""One short function per precondition, which its docstring states. Importing fills the table."""

from badbatch.guards.rules import (
    attention,
    counts,
    embeddings,
    empty,
    indexing,
    losses,
    matrices,
    normalisation,
    padding,
    pooling,
    recurrent,
    regions,
    resampling,
    sampling,
    segments,
    sparse,
)

__all__ = [
    "attention",
    "counts",
    "embeddings",
    "empty",
    "indexing",
    "losses",
    "matrices",
    "normalisation",
    "padding",
    "pooling",
    "recurrent",
    "regions",
    "resampling",
    "sampling",
    "segments",
    "sparse",
]
