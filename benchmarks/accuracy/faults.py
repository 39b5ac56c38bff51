"""Plants one fault in a healthy batch, and records the truth about it."""

import random
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.accuracy import cuts
from benchmarks.accuracy.models.padding import SPARE_POSITIONS
from benchmarks.accuracy.subject import Batch, Subject, graph_path, graphs_in

VOID = 255
CORRUPT = {"leave_out", "correct_value"}


@dataclass(frozen=True)
class Fault:
    batch: Batch
    """The whole batch, with the fault in it."""
    planted: Mapping[str, Tensor]
    """For each tensor that is to blame, True at the cells that are."""
    valid: tuple[int, int]
    """What the layer or loss that fails takes, both ends included."""
    fix: Callable[[Batch], Batch]
    """The real fix. It knows no coordinates, so it also applies to a cut batch."""
    remedies: Set[str]
    """The values of a report's `fix_kind` that fit how the fault came about."""
    second: Callable[[Batch], Batch] | None = None
    """Adds a fault in another row, which the step meets later. `batch` is without it."""

    @property
    def given(self) -> Batch:
        return self.second(self.batch) if self.second else self.batch


def real_cells(subject: Subject, path: str) -> Tensor:
    """Returns True at the cells of a tensor that are not padding."""
    tensor, axes = subject.batch[path], subject.axes.get(path, "")
    if "l" not in axes:
        return tensor != -100
    real = subject.batch[subject.mask].bool() != subject.hidden
    real = real.T if axes.startswith("l") else real
    return real.reshape(*real.shape, *[1] * (tensor.ndim - 2)).expand_as(tensor)


def _one_of(cells: Tensor, rng: random.Random) -> Tensor:
    chosen = torch.zeros(cells.shape, dtype=torch.bool)
    chosen[tuple(rng.choice(cells.nonzero().tolist()))] = True
    return chosen


def _filled(subject: Subject, planted: Mapping[str, Tensor], value: float) -> Batch:
    changed = {path: subject.batch[path].masked_fill(at, value) for path, at in planted.items()}
    return subject.batch | changed


def replaced(batch: Batch, paths: list[str], value: float, by: float) -> Batch:
    """Replaces a value in some fields of the whole batch, or of a cut one."""
    # A graph's path changes when earlier graphs are cut, so only the field's name is compared.
    names = {path.rpartition(".")[2] for path in paths}
    return batch | {
        path: tensor.masked_fill(tensor.isnan() if value != value else tensor == value, by)
        for path, tensor in batch.items()
        if path.rpartition(".")[2] in names
    }


def _replacing(paths: list[str], value: int, by: int) -> Callable[[Batch], Batch]:
    return lambda batch: replaced(batch, paths, value, by)


def _id(subject: Subject, rng: random.Random) -> Fault:
    path, rows = rng.choice(list(subject.tables.items()))
    added = rng.choice([rows, rows + rng.randint(1, min(5, rows - 1))])
    stories = (
        (added, {"larger_table"}),
        (added, {"larger_table"}),
        (rows * rng.randint(3, 50), CORRUPT),
    )
    value, remedies = rng.choice([*stories, (-1, {"replace_marker"})])
    return _in_table(subject, path, _one_of(real_cells(subject, path), rng), value, remedies)


def _marker(subject: Subject, rng: random.Random) -> Fault:
    path = next(iter(subject.tables))
    real = real_cells(subject, path)
    cells = _one_of(real, rng) | _one_of(real, rng) | _one_of(real, rng)
    return _in_table(subject, path, cells, rng.choice([-100, -200]), {"replace_marker"})


def _in_table(subject: Subject, path: str, cells: Tensor, value: int, remedies: Set[str]) -> Fault:
    planted, rows = {path: cells}, subject.tables[path]
    ids, labels = subject.batch[path], subject.batch[subject.labels]
    if (
        value != -100
        and ids.shape == labels.shape
        and torch.equal(ids[labels >= 0], labels[labels >= 0])
    ):
        planted[subject.labels] = planted[path]  # a language model's labels are copies of its ids
    fix = _replacing(list(planted), value, rows - 1)
    return Fault(_filled(subject, planted, value), planted, (0, rows - 1), fix, remedies)


def _wrapped(subject: Subject, rng: random.Random) -> Fault:
    """The ids were stored as int8. With a table of 128 rows or fewer nothing fails."""
    path, rows = next(iter(subject.tables.items()))
    ids = subject.batch[path] % 256

    def unwrapped(cut: Batch) -> Batch:
        return cut | {path: cut[path] % 256}

    batch = subject.batch | {path: ids.to(torch.int8).long()}
    return Fault(batch, {path: ids >= 128}, (0, rows - 1), unwrapped, {"wider_type"})


def _range(subject: Subject, rng: random.Random) -> Fault:
    """The labels are the data's own codes, such as years."""
    path, start = subject.labels, rng.choice([10, 100, 2015])
    labels = subject.batch[path]

    def from_zero(cut: Batch) -> Batch:
        return cut | {path: cut[path] - start * (cut[path] > 0)}

    batch = subject.batch | {path: labels + start * (labels >= 0)}
    return Fault(batch, {path: labels >= 0}, (0, subject.classes - 1), from_zero, {"shift_range"})


def _two_faults(subject: Subject, rng: random.Random) -> Fault:
    """A bad id, and a bad label in another row. In a batch of one row there is only the id."""
    first, labels = _id(subject, rng), subject.batch[subject.labels]
    path, cells = next(iter(first.planted.items()))
    row = int(cells.nonzero()[0, subject.axes[path].index("b")])
    others = (labels >= 0) & cuts.in_rows(subject, subject.labels, torch.arange(len(labels)) != row)
    if not others.any():
        return first
    at, bad = (
        tuple(others.nonzero()[-1]),
        10_000 + subject.classes,
    )  # a language model skips the first

    def second(batch: Batch) -> Batch:
        return batch | {subject.labels: batch[subject.labels].index_put(at, torch.tensor(bad))}

    return replace(first, second=second)


def _label(subject: Subject, rng: random.Random) -> Fault:
    path, classes = subject.labels, subject.classes
    labels, valid = subject.batch[path], (0, classes - 1)
    if rng.random() < 0.25:  # counted from 1
        batch = subject.batch | {path: labels + (labels >= 0)}

        def from_zero(cut: Batch) -> Batch:
            return cut | {path: cut[path] - (cut[path] > 0).long()}

        return Fault(batch, {path: batch[path] == classes}, valid, from_zero, {"shift_range"})
    stories = (classes, {"more_classes"}), (2 * classes + rng.randint(3, 20), CORRUPT)
    value, remedies = rng.choice([*stories, (-1, {"ignore_index"})])
    planted = {path: _one_of(labels >= 0, rng)}
    fix = _replacing([path], value, 0)
    return Fault(_filled(subject, planted, value), planted, valid, fix, remedies)


def _length(subject: Subject, rng: random.Random) -> Fault:
    """The model's builder has made one row too long."""
    most = subject.positions - SPARE_POSITIONS
    too_long = real_cells(subject, subject.mask).sum(1) > most
    paths = (path for path, axes in subject.axes.items() if "l" in axes)
    planted = {path: cuts.in_rows(subject, path, too_long) for path in paths}
    valid = (0, subject.positions - 1)
    return Fault(
        subject.batch, planted, valid, lambda cut: cuts.truncated(subject, cut, most), {"truncate"}
    )


def _void_pixel(subject: Subject, rng: random.Random) -> Fault:
    path = subject.labels
    patch = torch.zeros(subject.batch[path].shape, dtype=torch.bool)
    row, top, left = map(rng.randrange, patch.shape)
    patch[row, top : top + rng.randint(1, 4), left : left + rng.randint(1, 4)] = True
    planted, valid = {path: patch}, (0, subject.classes - 1)
    return Fault(
        _filled(subject, planted, VOID),
        planted,
        valid,
        _replacing([path], VOID, -100),
        {"ignore_index"},
    )


def _nan(subject: Subject, rng: random.Random) -> Fault:
    planted = {subject.features: _one_of(real_cells(subject, subject.features), rng)}

    def zeroed(cut: Batch) -> Batch:
        return {path: tensor.nan_to_num() for path, tensor in cut.items()}

    return Fault(_filled(subject, planted, torch.nan), planted, (0, 1), zeroed, {"fill_missing"})


def _masked_row(subject: Subject, rng: random.Random) -> Fault:
    mask = subject.batch[subject.mask]
    row = torch.arange(len(mask)) == rng.randrange(len(mask))
    planted = {subject.mask: cuts.in_rows(subject, subject.mask, row)}
    batch = _filled(subject, planted, subject.hidden)
    return Fault(
        batch,
        planted,
        (0, 1),
        lambda cut: unmasked(subject, cut),
        {"unmask", "empty_mask", "empty_row"},
    )


def unmasked(subject: Subject, batch: Batch) -> Batch:
    """Shows the first position of each row that shows none."""
    mask = batch[subject.mask].clone()
    mask[(mask.bool() == subject.hidden).all(1), :1] = not subject.hidden
    return batch | {subject.mask: mask}


def _edge(subject: Subject, rng: random.Random) -> Fault:
    nodes = [len(graph["x"]) for graph in graphs_in(subject.batch)]
    row = rng.choice([len(nodes) - 1, rng.randrange(len(nodes))])
    path = graph_path(row, "edge_index")
    planted = {path: _one_of(subject.batch[path] >= 0, rng)}
    # A smaller value would land on a node of a later graph, and raise nothing.
    value = sum(nodes[row:]) + rng.choice([0, rng.randint(1, 30)])

    def clamped(cut: Batch) -> Batch:
        return cut | {
            graph_path(at, "edge_index"): graph["edge_index"].clamp(max=len(graph["x"]) - 1)
            for at, graph in enumerate(graphs_in(cut))
        }

    return Fault(_filled(subject, planted, value), planted, (0, sum(nodes) - 1), clamped, CORRUPT)


PLANTERS: dict[str, Callable[[Subject, random.Random], Fault]] = {
    "id": _id,
    "label": _label,
    "length": _length,
    "void pixel": _void_pixel,
    "NaN": _nan,
    "masked row": _masked_row,
    "edge": _edge,
    "marker": _marker,
    "wrapped ids": _wrapped,
    "range": _range,
    "two faults": _two_faults,
}
