"""Checks the addresses of one launch against the tensors that they were computed from."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from badbatch.batch.array import Array
from badbatch.hooks.sites import Site


@dataclass(frozen=True)
class Extent:
    """The memory behind a tensor argument. That is all of its storage, as on a GPU."""

    name: str
    pointer: int
    start: int
    stop: int
    itemsize: int

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Extent":
        storage, size = tensor.untyped_storage(), tensor.element_size()
        start = storage.data_ptr()
        return cls(name, tensor.data_ptr(), start, start + storage.nbytes(), size)

    @property
    def valid(self) -> tuple[int, int]:
        return self.offset(self.start), self.offset(self.stop) - 1

    def offset(self, address: int) -> int:
        return (address - self.pointer) // self.itemsize


@dataclass(frozen=True)
class Origin:
    """What an integer or a pointer inside a kernel was computed from."""

    extents: frozenset[Extent] = frozenset()  # the arguments that it points into
    loaded_from: frozenset[Extent] = frozenset()  # those whose values it depends on
    places: Array | None = None  # if that is one load: each lane's index into its storage


@dataclass
class Overrun:
    """All accesses of one line of a kernel that miss one tensor. The numbers are of the first."""

    verb: str
    extent: Extent
    offset: int
    line: str  # of the kernel
    site: Site
    count: int = 0
    loaded_from: frozenset[Extent] = frozenset()
    places: set[int] = field(default_factory=set)  # of the loaded values that lead outside


@dataclass
class Memory:
    where: Callable[[], tuple[str, Site]]
    overruns: dict[tuple[str, str], Overrun] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)

    def allowed(
        self, verb: str, addresses: Array, width: int, mask: Array, origin: Origin
    ) -> Array:
        """Returns `mask` without the lanes that are out of bounds, and notes those."""
        if not origin.extents:  # a pointer that was loaded from a table could point anywhere
            return mask
        if verb != "reads":
            self.written |= {each.name for each in origin.extents}
        signed, inside = addresses.astype(np.int64), np.zeros(addresses.shape, bool)
        for each in origin.extents:
            inside |= (signed >= each.start) & (signed <= each.stop - width)
        if (bad := mask & ~inside).any():
            self._note(verb, int(signed[bad][0]), bad, origin)
        return np.asarray(mask & inside)

    def _note(self, verb: str, address: int, bad: Array, origin: Origin) -> None:
        extent = min(origin.extents, key=lambda each: abs(each.offset(address)))
        line, site = self.where()
        first = Overrun(verb, extent, extent.offset(address), line, site)
        overrun = self.overruns.setdefault((line, extent.name), first)
        overrun.count += int(bad.sum())
        overrun.loaded_from |= origin.loaded_from
        if origin.places is not None:
            overrun.places.update(np.broadcast_to(origin.places, bad.shape)[bad].tolist())
