"""The report names the sample of the data set, however the loader drew and collated it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from training import CLASSES, WORDS, Net, loaded, notes_of, reported

import badbatch

BAD = 23


class Reviews:
    def __init__(self, ragged=False):
        self.ragged = ragged

    def __len__(self):
        return 40

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        ids = torch.randint(1, WORDS, (3 + index % 5 if self.ragged else 6,), generator=generator)
        label = CLASSES if index == BAD else index % CLASSES
        return {"ids": ids, "label": label, "path": f"reviews/{index}.txt"}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Reviews().__getitem__, range(40))


def sorted_and_padded(samples):
    samples = sorted(samples, key=lambda each: -len(each["ids"]))
    ids = pad_sequence([each["ids"] for each in samples], batch_first=True)
    return {"ids": ids, "label": torch.tensor([each["label"] for each in samples])}


def train(model, batches):
    for batch in batches:
        scores = model(batch["ids"])
        F.cross_entropy(scores.view(-1, CLASSES) / 2, batch["label"].view(-1)).backward()


def read_ahead(loader):
    yield from list(loader)


LOADERS = {
    "shuffled": lambda: DataLoader(Reviews(), 8, shuffle=True),
    "one row": lambda: DataLoader(Reviews(), 1, shuffle=True),
    "workers": lambda: DataLoader(Reviews(), 8, shuffle=True, num_workers=2),
    "read ahead": lambda: read_ahead(DataLoader(Reviews(), 8, shuffle=True)),
    "distributed": lambda: DataLoader(
        Reviews(), 4, sampler=DistributedSampler(Reviews(), 2, BAD % 2, shuffle=False)
    ),
    "subset": lambda: DataLoader(Subset(Subset(Reviews(), range(39, 0, -1)), range(5, 30)), 8),
    "stream": lambda: DataLoader(Stream(), 8),
    "sorted": lambda: DataLoader(Reviews(ragged=True), 8, True, collate_fn=sorted_and_padded),
}


def failing(tmp_path, model, action, **options):
    with pytest.raises((IndexError, RuntimeError, ValueError)):  # noqa: SIM117
        with badbatch.capture(model, tmp_path) as capture:
            action()
    return reported(capture.path, **options)


@pytest.mark.parametrize("name", LOADERS)
def test_the_cause_leads_with_the_sample(tmp_path, name):
    torch.manual_seed(0)
    model = Net()
    report = failing(tmp_path, model, lambda: train(model, LOADERS[name]()))
    (sample,) = report.samples
    assert (sample.index, sample.keys) == (BAD, {"path": f"reviews/{BAD}.txt"})
    assert f"(reviews/{BAD}.txt): " in report.cause
    assert f"['label'][{sample.row}] is {CLASSES}" in report.cause
    assert report.failure.line == f"test_samples.py:{train.__code__.co_firstlineno + 3}"


def test_a_batch_that_the_script_has_reordered_names_no_sample(tmp_path):
    model, loader = Net(), DataLoader(Reviews(), 8)
    flipped = ({key: batch[key].flip(0) for key in ("ids", "label")} for batch in loader)
    assert failing(tmp_path, model, lambda: train(model, flipped)).samples == []


def test_labels_that_lost_their_last_dimension_still_name_the_sample(tmp_path):
    model = Net()
    data = [
        (each["ids"], torch.tensor([each["label"]]))
        for each in map(Reviews().__getitem__, range(40))
    ]
    batches = ({"ids": ids, "label": label[:, 0]} for ids, label in DataLoader(data, 8))
    assert failing(tmp_path, model, lambda: train(model, batches)).samples[0].index == BAD


def test_a_redacted_report_keeps_only_the_index(tmp_path):
    model, loader = Net(), DataLoader(Reviews(), 8)
    report = failing(tmp_path, model, lambda: train(model, loader), redact=True)
    assert [each.index for each in report.samples] == [BAD]
    assert "reviews/" not in report.model_dump_json()


def fit(model, loader, optimizer):
    for features, clicks, weight in loader:
        losses = F.binary_cross_entropy(model(features)[:, 0], clicks, reduction="none")
        optimizer.zero_grad()
        (losses * weight).mean().backward()
        optimizer.step()


def test_spoiled_weights_are_traced_to_the_step_that_spoiled_them(tmp_path):
    torch.manual_seed(0)
    weights = torch.rand(64)
    weights[BAD] = torch.inf
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.ones(64), weights)
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    report = failing(tmp_path, model, lambda: fit(model, DataLoader(data, 8), optimizer))
    assert report.cause.startswith(f"dataset[{BAD}]: inputs['weight'][7] is inf")
    assert "Captured in step 3." in notes_of(tmp_path / "bundle.pt")


def test_a_loss_that_grew_is_not_blamed_on_a_sample(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    data = torch.utils.data.TensorDataset(torch.randn(1024, 4), torch.randn(1024, 1))
    with badbatch.capture(model, tmp_path) as capture:
        for features, price in DataLoader(data, 8):
            loss = F.mse_loss(model(features), price)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    report = reported(capture.path)
    assert "growing since step" in report.cause and report.samples == []


def test_a_sample_is_blamed_even_if_the_loss_had_been_growing(tmp_path):
    model, data = nn.Linear(4, 1), torch.rand(64, 4) + 1
    data[61] = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with badbatch.capture(model, tmp_path) as capture:
        for step, x in enumerate(DataLoader(data, 8)):
            (model(x.log()).square().mean() + 10**step).backward()
            optimizer.step()
    assert loaded(capture.path).record.capture.loss_growth
    assert [each.index for each in reported(capture.path).samples] == [61]


def test_a_bad_step_that_cannot_be_saved_says_so(tmp_path, capsys):
    model = nn.Linear(4, 1)
    with badbatch.capture(model, tmp_path) as capture:
        (model(torch.ones(3, 4)).sum() * torch.nan).backward()  # no variable holds the batch
        torch.optim.SGD(model.parameters()).step()
    assert capture.path is None and "no bundle was written" in capsys.readouterr().err
