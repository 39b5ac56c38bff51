"""One short function per precondition, which its docstring states. Importing fills the table."""

from badbatch.guards.rules import (  # noqa: F401
    attention,
    counts,
    embeddings,
    empty,
    groups,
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
