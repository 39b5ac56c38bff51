"""Tables that are looked up by id."""

from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.rules.indexing import GATHER, GATHER_ROWS, SELECT, SELECT_FILES, index_select
from badbatch.guards.table import BadArgument, indices_in, rule

_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")


@rule(
    "embedding",
    cuda=(SELECT, GATHER, GATHER_ROWS),
    files=SELECT_FILES,
    via=("nn.Embedding", "F.embedding"),
)
def embedding(weight: Tensor, indices: Tensor) -> BadArgument | None:
    """Each id is at least 0 and less than the number of rows. `padding_idx` exempts none."""
    return index_select(weight, 0, indices)


@rule(
    "embedding_renorm",
    cuda=(
        'index >= -num_weights && index < num_weights && "embedding_renorm_: index out of bounds"',
        'index >= 0 && index < num_weights && "embedding_renorm_: index out of bounds"',
        *(SELECT, GATHER, GATHER_ROWS),  # up to 2.11 at least, only the lookup after it asserts
    ),
    files=("Embedding.cu",),
    via=("nn.Embedding with max_norm", "nn.EmbeddingBag with max_norm"),
)
def embedding_renorm(self: Tensor, indices: Tensor) -> BadArgument | None:
    """Each id lies from -n to n - 1, where n is the number of rows."""
    return indices_in(indices, self.shape[0], negative=True)


@rule(
    *_BAGS,
    cuda=(
        "!has_invalid_index && "
        '"Invalid input index in EmbeddingBag: index out of range [0, numRows)"',
        "input[emb] < numRows",
    ),
    files=("EmbeddingBag.cu",),
    via=("nn.EmbeddingBag", "F.embedding_bag"),
)
def bag_ids(weight: Tensor, indices: Tensor) -> BadArgument | None:
    """Each id is at least 0 and less than the number of rows."""
    return indices_in(indices, weight.shape[0])


@rule(
    *_BAGS,
    cuda=("end >= begin",),
    files=("EmbeddingBag.cu",),
    via=("nn.EmbeddingBag", "F.embedding_bag"),
)
def bag_offsets(indices: Tensor, offsets: Tensor, include_last_offset: bool) -> BadArgument | None:
    """Offsets never decrease, and none is more than the number of ids. The rule is in doubt for the
    last offset under `include_last_offset`, which older kernels are known not to read.
    """
    count = indices.numel()
    if offsets.ndim != 1 or len(offsets) < 2:
        return None
    starts = offsets.clone()
    starts[0] = 0  # as CUDA takes it; a CPU has its own word on any other
    ordered = starts.clamp(0, count).cummax(0).values
    bad = starts != ordered
    if not bad.any():
        return None
    first = int(bad.nonzero()[0])
    valid = (int(ordered[first - 1]), count)
    only_last = include_last_offset and first == len(offsets) - 1
    return BadArgument(Kind.OFFSET_OUT_OF_RANGE, valid, offsets, bad, ordered, doubtful=only_last)
