"""Turns a seed into a model and a batch that fails for one known reason."""

import importlib
import random
from dataclasses import dataclass

import torch

from benchmarks.accuracy import plain
from benchmarks.accuracy.faults import PLANTERS, Fault
from benchmarks.accuracy.subject import GRAPHS, Architecture, Subject

# How often each is drawn. `torch` is our own code, so it is drawn only when asked for.
FAMILIES = {"transformers": 3, "timm": 1, "pyg": 1, "torch": 0}
_FAULT_WEIGHTS = {"id": 2, "label": 2, "length": 2, "edge": 5}  # 1 for the others
MAX_ATTEMPTS = 100


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    architecture: str
    kind: str
    subject: Subject
    fault: Fault
    error: plain.Error
    """How the whole batch fails in plain PyTorch."""

    @property
    def rows(self) -> list[int]:
        """The rows of the batch that hold the fault."""
        path, cells = next(iter(self.fault.planted.items()))
        if path.startswith(GRAPHS):
            return [int(path.removeprefix(f"{GRAPHS}[").partition("]")[0])]
        return cells.nonzero()[:, self.subject.axes.get(path, "b").index("b")].unique().tolist()

    @property
    def truth(self) -> str:
        path, cells = next(iter(self.fault.planted.items()))
        at, values = cells.nonzero()[0].tolist(), self.fault.batch[path]
        return (
            f"{int(cells.sum())} cells of {path} {list(values.shape)} in rows {self.rows}; the "
            f"first, {at}, is {values[tuple(at)].item()}; valid is {self.fault.valid}; it fails in "
            f"{self.error.site.module!r} with: {self.error.message[:150]}"
        )


def architectures(family: str) -> tuple[Architecture, ...]:
    """Imports the family's library, and so raises if that is missing or broken."""
    return importlib.import_module(f"benchmarks.accuracy.models.of_{family}").ARCHITECTURES


def family_of(seed: int) -> str:
    return random.Random(f"family {seed}").choices(list(FAMILIES), list(FAMILIES.values()))[0]


def draw(seed: int, family: str, kind: str | None = None) -> Draw:
    """Draws until the healthy batch passes, the faulty one fails, and the real fix cures it."""
    rng, known = random.Random(seed), architectures(family)
    kinds = [each for each in PLANTERS if any(each in x.faults for x in known)]
    kind = kind or rng.choices(kinds, [_FAULT_WEIGHTS.get(each, 1) for each in kinds])[0]
    for _ in range(MAX_ATTEMPTS):
        torch.manual_seed(rng.getrandbits(32))
        architecture = rng.choice([each for each in known if kind in each.faults])
        subject = architecture.build(rng, kind)
        fault = PLANTERS[kind](subject, rng)
        healthy = fault.fix(fault.batch) if kind == "length" else subject.batch
        if plain.run(subject, healthy) or plain.run(subject, fault.fix(fault.batch)):
            continue
        if kind == "two faults" and not fault.second:
            continue
        if error := plain.run(subject, fault.batch):
            return Draw(seed, family, architecture.name, kind, subject, fault, error)
    raise RuntimeError(f"seed {seed} gave no {kind} fault of {family} in {MAX_ATTEMPTS} attempts")
