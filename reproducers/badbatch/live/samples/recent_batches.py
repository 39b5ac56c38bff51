"""Keeps the latest batches of all loaders, since a trainer may read several ahead of its step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from badbatch.batch.nested import map_batch, tensors_in
from badbatch.hooks import internals, operators
from badbatch.integrations.offers import LoadedBatch
from badbatch.live import host_copies

LEAST_BATCHES, MAX_BATCHES = 2, 64
MAX_DEPTH = 5
MAX_BYTES = 256 << 20
MAX_TENSORS = 192  # each tensor from a worker holds a file descriptor open


class RecentBatches:
    """Holds references. Only a batch on the GPU is copied, since training needs that memory."""

    def __init__(self) -> None:
        self._kept: deque[tuple[LoadedBatch, int, int]] = deque()
        self._bytes = self._tensors = 0

    def __iter__(self) -> Iterator[LoadedBatch]:
        return iter([batch for batch, _, _ in self._kept])

    def add(self, batch: LoadedBatch) -> None:
        tensors = list(tensors_in(batch.value, MAX_DEPTH, opens_objects=True))
        size = sum(x.nbytes for x in tensors if internals.has_values(x))
        if not tensors:
            size = MAX_BYTES  # it is unknown
        if any(x.is_cuda for x in tensors):
            with operators.hidden():
                batch = replace(batch, value=map_batch(host_copies.sent, batch.value))
        self._kept.append((batch, size, len(tensors)))
        self._bytes += size
        self._tensors += len(tensors)
        while len(self._kept) > LEAST_BATCHES and self._is_too_much():
            _, size, count = self._kept.popleft()
            self._bytes -= size
            self._tensors -= count

    def _is_too_much(self) -> bool:
        return (
            len(self._kept) > MAX_BATCHES or self._bytes > MAX_BYTES or self._tensors > MAX_TENSORS
        )
