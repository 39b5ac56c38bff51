"""`badbatch.scan` lists exactly the planted samples, and leaves the model as it was."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import badbatch

WORDS, CLASSES = 30, 4
CAUSES = {
    "word": f"is {WORDS}; embedding in layer 0 takes 0 to {WORDS - 1}",
    "label": f"is {CLASSES}; nll_loss takes 0 to {CLASSES - 1}",
    "weight": "the loss is not finite",
    "scale": "the step raises ValueError",
    "file": "loading it raises OSError",
}


class Reviews:
    def __init__(self, size, faults):
        self.size, self.faults, self.loaded = size, faults, set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.add(index)
        fault = self.faults.get(index)
        if fault == "file":
            raise OSError(f"{index}.txt is truncated")
        ids = torch.randint(WORDS, (5,), generator=torch.Generator().manual_seed(index))
        ids[2] = WORDS if fault == "word" else ids[2]
        return {
            "ids": ids,
            "label": CLASSES if fault == "label" else index % CLASSES,
            "weight": torch.nan if fault == "weight" else 1.0,
            "scale": -1.0 if fault == "scale" else 1.0,
            "path": f"{index}.txt",
        }


class Stream(IterableDataset):
    def __init__(self, reviews):
        self.reviews = reviews

    def __iter__(self):
        return map(self.reviews.__getitem__, range(len(self.reviews)))


def reversed_and_padded(samples):
    batch = default_collate(samples[::-1])
    return batch | {"ids": pad_sequence(list(batch["ids"]), batch_first=True)}


def build():
    head = nn.Flatten(), nn.BatchNorm1d(20), nn.Linear(20, CLASSES)
    return nn.Sequential(nn.Embedding(WORDS, 4), *head)


def step(model, batch):
    # A `torch.compile` in any earlier test has switched the default off.
    torch.distributions.Normal(0.0, batch["scale"], validate_args=True)
    losses = F.cross_entropy(model(batch["ids"]), batch["label"], reduction="none")
    return (losses * batch["weight"]).mean()


def test_a_compiled_model_is_compiled_again_after_the_scan():
    graphs = []
    model = torch.compile(build(), backend=lambda graph, _: graphs.append(graph) or graph)
    loader = DataLoader(Reviews(8, {5: "word"}), 4)
    result = badbatch.scan(model, loader, step, quiet=True)
    assert [each.index for each in result.samples] == [5] and not graphs
    model(torch.zeros(2, 5, dtype=torch.long))
    assert graphs


@pytest.mark.parametrize("seed", range(24))
def test_it_finds_the_planted_samples_and_no_others(seed):
    draw = random.Random(seed)
    is_stream, batch_size = seed % 4 == 3, draw.choice([2, 7, 40])
    size = batch_size * draw.randint(3, 6) + draw.choice([0, 2])
    kinds = [kind for kind in CAUSES if not (is_stream and kind == "file")]
    faults = {x: draw.choice(kinds) for x in draw.sample(range(size), draw.randint(0, 5))}
    data = Reviews(size, faults)
    loader = DataLoader(
        Stream(data) if is_stream else data,
        batch_size,
        shuffle=not is_stream and draw.random() < 0.5,
        drop_last=draw.random() < 0.5,
        collate_fn=draw.choice([None, reversed_and_padded]),
        num_workers=2 * (seed % 12 == 0),
    )
    result = badbatch.scan(build(), loader, step, quiet=True)
    assert (result.checked, result.complete, result.notes) == (size, True, [])
    assert [each.index for each in result.samples] == sorted(faults)
    for each in result.samples:
        assert CAUSES[faults[each.index]] in each.cause
        assert faults[each.index] == "file" or each.keys == {"path": f"{each.index}.txt"}


def test_a_step_that_trains_changes_nothing():
    model = build()
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())

    def training_step(model, batch):
        step(model, batch).backward()
        optimizer.step()

    draws = torch.get_rng_state()
    result = badbatch.scan(model, DataLoader(Reviews(40, {9: "weight"}), 8, True), training_step)
    assert [each.index for each in result.samples] == [9]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters()) and not optimizer.state
    assert torch.equal(torch.get_rng_state(), draws)


@pytest.mark.parametrize("has_penalty", [False, True])
def test_a_loss_that_is_kept_holds_no_activations(has_penalty):
    losses, activations = [], []

    def keeps_its_loss(model, batch):
        hidden = model(batch["ids"]) + 1
        activations.append(StorageWeakRef(hidden.untyped_storage()))
        losses.append(hidden.sin().sum())
        if has_penalty:
            torch.autograd.grad(losses[-1], hidden, retain_graph=True)
        losses[-1].backward()

    result = badbatch.scan(build(), DataLoader(Reviews(16, {}), 8), keeps_its_loss)
    assert (result.checked, result.samples, result.notes) == (16, [], [])
    assert all(each.expired() for each in activations)


def test_only_the_samples_that_are_asked_for_are_loaded(tmp_path):
    data = Reviews(60, {11: "label", 12: "label"})
    loader = DataLoader(Subset(data, range(50, 5, -1)), 8)
    badbatch.scan(build(), loader, step, samples=[11, 30], out=tmp_path)
    saved = json.loads((tmp_path / "scan.json").read_text())
    assert data.loaded == {11, 30} and (saved["version"], saved["checked"]) == (1, 2)
    assert [(each["index"], each["loader"]) for each in saved["samples"]] == [(11, "train")]


def test_ctrl_c_keeps_what_was_found():
    def interrupted(model, batch):
        if "24.txt" in batch["path"]:
            raise KeyboardInterrupt
        return step(model, batch)

    result = badbatch.scan(build(), DataLoader(Reviews(40, {3: "word"}), 8), interrupted)
    assert (result.complete, result.checked, result.samples[0].index) == (False, 24, 3)


def test_a_nan_that_steps_hand_on_convicts_no_healthy_sample():
    carried = torch.zeros(())

    def recurrent(model, batch):
        return carried.add_(step(model, batch).detach())

    result = badbatch.scan(build(), DataLoader(Reviews(40, {19: "weight"}), 8), recurrent)
    assert not result.complete and result.samples == []


def test_a_fault_of_a_whole_batch_is_only_a_note():
    def needs_no_pair(model, batch):
        return step(model, batch) / (not {"9.txt", "10.txt"} <= {*batch["path"]})

    result = badbatch.scan(build(), DataLoader(Reviews(40, {}), 8), needs_no_pair)
    assert result.samples == [] and "none of its samples failed alone" in result.notes[0]


def test_a_model_that_fails_on_everything_blames_no_sample():
    result = badbatch.scan(nn.Linear(3, 2), DataLoader(torch.ones(16, 4), 4))
    assert (result.samples, result.complete) == ([], False) and "shapes" in result.notes[0]


def test_the_last_part_of_a_list_goes_to_the_loss():
    loader = DataLoader([(torch.ones(3), label) for label in (0, 2, 1, -1)], 4)
    result = badbatch.scan(nn.Linear(3, 2), loader, loss_fn=F.cross_entropy)
    assert [each.index for each in result.samples] == [1, 3]
    assert "2 samples of the train loader" in " ".join(str(result).split())
    assert "Only the first part" in badbatch.scan(nn.Linear(3, 2), loader).notes[0]


def test_a_list_of_batches_is_refused():
    with pytest.raises(badbatch.BadInput, match="not a Linear and a list"):
        badbatch.scan(nn.Linear(3, 2), [torch.ones(3)])
