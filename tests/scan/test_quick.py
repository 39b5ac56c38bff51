"""A quick scan finds what a full one does of the faults that it claims, in far fewer steps."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import badbatch

SIZE = 600


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 4), nn.Embedding(12, 4)
        self.kinds = nn.ModuleList([nn.Embedding(3, 4), nn.Embedding(30, 4), nn.Embedding(9, 4)])
        self.head, self.steps = nn.Linear(4, 5), 0

    def forward(self, ids, kinds, age, x, labels, number):
        self.steps += 1
        states = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        kind = self.kinds[0](kinds[:, 0]) + self.kinds[1](kinds[:, 1]) + self.kinds[2](age // 10)
        scores = self.head(states + (kind * x)[:, None])
        return {"loss": F.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class Shifted(nn.Module):
    def forward(self, x):
        return (x + 1) * 2 + 1


def collate(samples):
    padded = {"ids": 0, "labels": -100}
    return {
        name: pad_sequence([each[name] for each in samples], True, padded[name])
        if name in padded
        else torch.stack([each[name] for each in samples])
        for name in samples[0]
    }


def sample(number, length):
    ranges = {"ids": (50, length), "labels": (5, length), "kinds": (3, 2)}
    drawn = {name: torch.randint(high, (size,)) for name, (high, size) in ranges.items()}
    drawn["kinds"][1] = torch.randint(30, ())
    return drawn | {
        "age": torch.randint(90, ()),
        "x": torch.randn(4),
        "number": torch.tensor(number),
    }


FAULTS = [
    lambda x: x["ids"][1:2].fill_(50),
    lambda x: x["labels"][1:2].fill_(-1),  # between the ignored label and the classes
    lambda x: x["kinds"][:1].fill_(3),  # which the other column allows
    lambda x: x["age"].fill_(95),
    lambda x: x["x"][2:].fill_(torch.inf),
    lambda x: x.update(sample(0, 13)),
]


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_each_planted_fault_and_no_other(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    data = [sample(number, draw.randint(2, 10)) for number in range(SIZE * 4)]
    planted = sorted(draw.sample(range(len(data)), len(FAULTS)))
    for index, plant in zip(planted, draw.sample(FAULTS, len(FAULTS)), strict=True):
        plant(data[index])
    model = Net()
    loader = DataLoader(data, 4, shuffle=bool(seed), collate_fn=collate)
    result = badbatch.scan(model, loader, quick=True, quiet=True)
    assert [each.index for each in result.samples] == planted
    assert (result.checked, result.complete) == (len(data), True)
    assert model.steps < SIZE / 6 and result.without_a_step > 0.9 * len(data)


def test_a_limit_may_be_a_size_of_the_batch_itself():
    def graph(nodes, last):
        return {"x": torch.ones(nodes, 2), "edges": torch.tensor([0, 1, last])}

    data = [graph(nodes := 3 + 5 * n % 7, nodes - 1) for n in range(100)]
    data[77] = graph(4, 4)
    model = nn.Linear(2, 1)
    loader = DataLoader(data, None)
    result = badbatch.scan(model, loader, lambda _, x: model(x["x"])[x["edges"]].sum(), quick=True)
    assert [each.index for each in result.samples] == [77] and result.without_a_step > 80


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_optimizes_its_graph_while_a_step_is_traced():
    model = torch.jit.trace(
        nn.Sequential(nn.Linear(4, 5), Shifted()), torch.ones(8, 4), check_trace=False
    )
    data = [(torch.randn(4), 5 if n == 70 else n % 5) for n in range(80)]
    result = badbatch.scan(model, DataLoader(data, 8), loss_fn=F.cross_entropy, quick=True)
    assert [each.index for each in result.samples] == [70] and not result.faults


def test_no_sample_is_blamed_for_what_only_the_trace_breaks():
    def loss(scores, labels):
        assert not torch._C._len_torch_dispatch_stack()
        return F.cross_entropy(scores, labels)

    data = [(torch.randn(4), n % 5) for n in range(40)]
    result = badbatch.scan(nn.Linear(4, 5), DataLoader(data, 8), loss_fn=loss, quick=True)
    assert (result.samples, result.checked) == ([], 40)


def test_the_summary_says_what_was_and_was_not_checked():
    data = [(torch.randn(4), n % 5) for n in range(80)]
    result = badbatch.scan(
        nn.Linear(4, 5), DataLoader(data, 8), loss_fn=F.cross_entropy, quick=True
    )
    assert result.exit_status == 0 and result.without_a_step == 80 - 3 * 8
    assert result.limits[0].startswith("batch[1]: 0 to 4, for nll_loss")
    assert "none is bad" not in str(result) and "without --quick" in str(result)


@pytest.mark.parametrize("bad", [-1, 100])
def test_a_gap_among_values_that_are_changed_on_their_way_is_not_trusted(bad):
    data = [(torch.ones(4), [0, 1, 2, 255, -100][n % 5]) for n in range(200)]
    data[150] = torch.ones(4), bad

    def loss(scores, labels):
        return F.cross_entropy(scores, labels.masked_fill(labels == 255, -100))

    result = badbatch.scan(nn.Linear(4, 3), DataLoader(data, 5), loss_fn=loss, quick=True)
    assert [each.index for each in result.samples] == [150] and result.without_a_step > 150
