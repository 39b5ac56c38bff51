"""Faults that are no single planted value: each builds its own model, batch and truth."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Bundle = dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    bundle: Bundle
    sources: set[str]
    """Those of `claim.source` that are true."""
    rows: list[int]
    remedies: set[str]
    fix: Callable[[Any], object]
    """The real fix, which changes the model."""
    says: list[object] = field(default_factory=list)
    """What the cause must name."""


class Queue(nn.Module):
    def __init__(self, slots: int, at: int, in_buffer: bool) -> None:
        super().__init__()
        self.project, self.wraps = nn.Linear(6, 4), False
        self.register_buffer("slots", torch.zeros(slots, 4))
        if in_buffer:
            self.register_buffer("at", torch.tensor(at))
        else:
            self.at = at

    def forward(self, x: Tensor) -> Tensor:
        places = self.at + torch.arange(len(x))
        self.slots[places % len(self.slots) if self.wraps else places] = self.project(x).detach()
        self.at += len(x)
        return self.slots.sum()


def _counter(rng: random.Random) -> Scenario:
    rows, slots = rng.randint(4, 16), rng.randint(40, 200)
    at = slots - rng.randint(1, rows - 1)
    bundle = {"model": Queue(slots, at, rng.random() < 0.5), "inputs": torch.randn(rows, 6)}
    return Scenario(bundle, {"counter"}, [], {"reset_counter"}, _setting("wraps", True), ["at", at])


class Sampler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.least = 0

    def forward(self, scores: Tensor, k: Tensor) -> Tensor:
        ordered = scores.sort(-1).values
        at = scores.shape[1] - k.clamp(min=self.least)
        return scores.masked_fill(scores < ordered.gather(1, at[:, None]), -torch.inf)


def _switched_off(rng: random.Random) -> Scenario:
    rows = rng.randint(3, 24)
    k, row = torch.randint(2, 20, (rows,)), rng.randrange(rows)
    k[row] = 0
    inputs = {"scores": torch.randn(rows, rng.randint(30, 300)), "k": k}
    bundle, says = {"model": Sampler(), "inputs": inputs}, [f"inputs['k'][{row}] is 0"]
    return Scenario(bundle, {"values"}, [row], {"replace_marker"}, _setting("least", 1), says)


class Normalised(nn.Module):
    def __init__(self, how: str) -> None:
        super().__init__()
        self.mix, self.how, self.epsilon = nn.Linear(5, 3, bias=False), how, 0.0

    def forward(self, x: Tensor) -> Tensor:
        squares = self.mix(x).pow(2).sum(1)
        if self.how == "root":
            return (squares + self.epsilon).sqrt()
        if self.how == "logarithm":
            return (squares + self.epsilon).log()
        return self.mix(x)[:, 0] / (squares + self.epsilon)


def _missing_epsilon(rng: random.Random) -> Scenario:
    x = torch.randn(rng.randint(3, 24), 5)
    x[row := rng.randrange(len(x))] = 0
    model = Normalised(rng.choice(["root", "logarithm", "division"]))
    bundle = {"model": model, "inputs": x, "backward": True, "check_finite": True}
    remedies, says = {"epsilon", "empty_mask"}, [f"inputs[{row}, :] is all 0", "scenarios.py"]
    return Scenario(bundle, {"values"}, [row], remedies, _setting("epsilon", 1e-6), says)


class MaskedLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.least = nn.Embedding(30, 30), 0

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        losses = F.cross_entropy(self.words(ids)[:, :-1].mT, ids[:, 1:], reduction="none")
        return (losses * counts[:, 1:]).sum(1) / counts[:, 1:].sum(1).clamp(min=self.least)


def _empty_mask(rng: random.Random) -> Scenario:
    ids = torch.randint(30, (rng.randint(1, 8), rng.randint(9, 30)))
    counts = (torch.arange(ids.shape[1]) >= torch.randint(1, 8, (len(ids), 1))).long()
    counts[row := rng.randrange(len(ids))] = 0
    inputs = {"ids": ids, "counts": counts}
    bundle = {"model": MaskedLoss(), "inputs": inputs, "backward": True, "check_finite": True}
    says = [f"inputs['counts'][{row}, :] is all 0"]
    return Scenario(bundle, {"values"}, [row], {"empty_mask"}, _setting("least", 1), says)


class Transcriber(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.forgives = nn.Linear(4, 20), False

    def forward(self, mels: Tensor, frames: Tensor, text: Tensor, lengths: Tensor) -> Tensor:
        scores = self.letters(mels).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, text, frames, lengths, zero_infinity=self.forgives)


def _short_clip(rng: random.Random) -> Scenario:
    rows = rng.randint(3, 8)
    frames, lengths = torch.randint(30, 50, (rows,)), torch.randint(9, 15, (rows,))
    frames[row := rng.randrange(rows)] = rng.randint(3, 8)
    mels = torch.randn(rows, int(frames.max()), 4)
    mels *= (torch.arange(mels.shape[1]) < frames[:, None])[..., None]
    text = torch.randint(1, 20, (rows, int(lengths.max())))
    text *= torch.arange(text.shape[1]) < lengths[:, None]
    inputs = mels, frames, text, lengths
    bundle = {"model": Transcriber(), "inputs": inputs, "backward": True, "check_finite": True}
    says = [f"{lengths[row]} labels", f"{frames[row]} frames"]
    fix = _setting("forgives", True)
    return Scenario(bundle, {"too_few_frames"}, [row], {"zero_infinity"}, fix, says)


class Matcher(nn.Module):
    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room

    def forward(self, anchors: Tensor, boxes: list[Tensor]) -> Tensor:
        if any(len(each) * anchors.shape[1] > self.room for each in boxes):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return sum(torch.cdist(*pair).sum() for pair in zip(anchors, boxes, strict=True))


def _crowded_sample(rng: random.Random) -> Scenario:
    counts = [rng.randint(2, 30) for _ in range(rng.randint(3, 8))]
    counts[row := rng.randrange(len(counts))] = rng.randint(200, 900)
    anchors, boxes = torch.rand(len(counts), 100, 4), [torch.rand(count, 4) for count in counts]
    bundle = {"model": Matcher(10_000), "inputs": {"anchors": anchors, "boxes": boxes}}
    says = [f"inputs['boxes'][{row}] has {counts[row]}", "scenarios.py"]
    return Scenario(bundle, {"unusual_size"}, [row], {"usual_size"}, _setting("room", 10**6), says)


class Atoms(nn.Module):
    def __init__(self, degrees: int) -> None:
        super().__init__()
        self.sites, self.degrees = nn.Embedding(5, 3), nn.Embedding(degrees, 3)
        self.is_fixed = False

    def forward(self, graphs: Any) -> Tensor:
        degree = torch.bincount(graphs.edge_index[1], minlength=graphs.num_nodes)
        x = graphs.x + self.degrees(degree.clamp(max=3) if self.is_fixed else degree)
        if "site_index" not in graphs:
            return x
        sites = graphs.site_index - graphs.ptr[:-1] if self.is_fixed else graphs.site_index
        return x + self.sites(sites)[graphs.batch]


def _rings(rng: random.Random) -> list[Any]:
    from torch_geometric.data import Data

    nodes = (torch.arange(rng.randint(14, 20)) for _ in range(rng.randint(3, 10)))
    return [Data(torch.randn(len(x), 3), torch.stack([x, x.roll(1)])) for x in nodes]


def _of_graphs(graphs: list[Any], degrees: int) -> Bundle:
    from torch_geometric.data import Batch

    return {"model": Atoms(degrees), "inputs": (Batch.from_data_list(graphs),)}


def _hub(rng: random.Random) -> Scenario:
    graphs, degrees = _rings(rng), rng.randint(4, 7)
    row, spokes = rng.randrange(len(graphs)), torch.arange(2, degrees + rng.randint(2, 6))
    added = torch.stack([spokes, torch.zeros_like(spokes)])
    graphs[row].edge_index = torch.cat([graphs[row].edge_index, added], 1)
    bundle, says = _of_graphs(graphs, degrees), [f"[{row}].edge_index", len(spokes) + 1]
    sources = {"computed", "values"} if len(spokes) + 1 == degrees else {"computed"}
    return Scenario(bundle, sources, [row], {"larger_table"}, _setting("is_fixed", True), says)


def _shifted_by_batching(rng: random.Random) -> Scenario:
    for graph in (graphs := _rings(rng)):
        graph.site_index = torch.randint(5, (1,))
    fix, says = _setting("is_fixed", True), ["site_index", "batching"]
    return Scenario(_of_graphs(graphs, 4), {"batching"}, [], {"unshifted"}, fix, says)


def _setting(name: str, value: object) -> Callable[[Any], object]:
    return lambda model: setattr(model, name, value)


SCENARIOS: dict[str, Callable[[random.Random], Scenario]] = {
    "counter": _counter,
    "top-k off": _switched_off,
    "missing epsilon": _missing_epsilon,
    "empty loss mask": _empty_mask,
    "short clip": _short_clip,
    "crowded sample": _crowded_sample,
    "hub": _hub,
    "shifted by batching": _shifted_by_batching,
}


def scenario(seed: int, kind: str) -> Scenario:
    torch.manual_seed(seed)
    return SCENARIOS[kind](random.Random(seed))
