"""The record that a person can open, where the loader's index is not enough."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from training import reported

import badbatch


def culprits(folder, model, loop):
    with pytest.raises(IndexError), badbatch.capture(model, out=folder), badbatch.guard():
        loop()
    return json.loads((folder / "failures.jsonl").read_text())["samples"]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_value_of_a_mapped_file_is_named_only_if_it_is_there_once(tmp_path, monkeypatch, copies):
    monkeypatch.chdir(tmp_path)
    stored = np.random.default_rng(0).integers(50, size=4000).astype(np.uint16)
    stored[[100, 2345]] = 77  # the first has other neighbours
    np.tile(stored, copies).tofile("tokens.bin")
    tokens, model = np.memmap("tokens.bin", np.uint16, "r")[1000:], nn.Embedding(50, 2)

    def loop():
        model(torch.tensor(np.stack([tokens[x : x + 16] for x in (3, 1340)]).astype(np.int64)))

    there = {"index": None, "source": {"file": "tokens.bin", "offset": 2345}}
    assert culprits(tmp_path / "out", model, loop) == [there] * (copies == 1)


def test_a_packed_block_leads_back_to_its_document(tmp_path):
    drawn = torch.randint(50, (20, 11), generator=torch.Generator().manual_seed(0))
    drawn[12, 5] = 50
    documents = [{"id": f"doc{n}", "tokens": x} for n, x in enumerate(drawn.tolist())]
    blocks, model = drawn.flatten()[:208].view(-1, 16), nn.Embedding(50, 2)

    def loop(documents=documents):
        for batch in DataLoader(blocks, 2):
            model(batch)

    (found,) = culprits(tmp_path, model, loop)
    assert (found["index"], found["keys"]) == (8, {"id": "doc12"})
    assert found["source"] == {"table": "documents", "row": 12, "column": "tokens", "offset": 5}


def test_a_label_is_found_in_a_list_that_the_script_batches_by_itself(tmp_path):
    labels = torch.randint(5, (90,), generator=torch.Generator().manual_seed(0)).tolist()
    labels[41] = 5
    records, model = [([1.0, 2.0], label, 5) for label in labels], nn.Linear(2, 5)

    def loop(records=records):
        for start in range(0, 90, 30):
            x, y, _ = map(torch.tensor, zip(*records[start : start + 30], strict=True))
            F.cross_entropy(model(x), y)

    (found,) = culprits(tmp_path, model, loop)
    assert found["source"] == {"table": "records", "row": 41, "column": 1}


class Masks(Dataset):
    def __init__(self, edge, mode):
        self.masks, self.mode = torch.zeros(6, 1, 1, 8, 8), mode
        self.masks[4, ..., 4:] = edge

    def __len__(self):
        return 6

    def __getitem__(self, index):
        mask = F.interpolate(self.masks[index], 16, mode=self.mode)
        return torch.full((1, 16, 16), float(index)), mask[0, 0].round().clamp(min=0).long()


@pytest.mark.parametrize(("edge", "mode"), [(11, "bicubic"), (12, "nearest")])
def test_a_transform_is_blamed_only_where_the_stored_mask_is_sound(tmp_path, edge, mode):
    model = nn.Conv2d(1, 12, 1)

    def loop():
        for image, mask in DataLoader(Masks(edge, mode), 3):
            F.cross_entropy(model(image), mask)

    (found,) = culprits(tmp_path, model, loop)
    is_sound = edge < 12
    assert found["index"] == 4 and ("interpolate" in found.get("made_by", "")) == is_sound
    report = reported(tmp_path / "bundle.pt")
    assert (report.fix_kind == "transform") == is_sound
    assert report.samples[0].made_by == found.get("made_by")


class Shards(IterableDataset):
    def __iter__(self):
        shard = get_worker_info().id
        for n in range(8):
            label = 9 if (shard, n) == (1, 6) else 0
            yield {"key": f"shard{shard}/{n}", "x": torch.ones(2) * n, "y": label}


def test_a_stream_of_several_workers_is_named_by_its_keys_and_no_index(tmp_path):
    model = nn.Linear(2, 3)

    def loop():
        for batch in DataLoader(Shards(), 4, num_workers=2):
            F.cross_entropy(model(batch["x"]), batch["y"])

    assert culprits(tmp_path, model, loop) == [{"index": None, "keys": {"key": "shard1/6"}}]


class Words:
    """As much of a tokenizer as badbatch uses."""

    words = (*(f"w{n}" for n in range(50)), "<tool>")

    def __len__(self):
        return len(self.words)

    def encode(self, text, add_special_tokens=False):
        return [self.words.index(x) if x in self.words else 0 for x in text.split()]

    def decode(self, ids):
        return " ".join(self.convert_ids_to_tokens(ids))

    def convert_ids_to_tokens(self, ids):
        return [self.words[each] for each in ids]


def test_a_token_leads_back_to_its_text_where_no_table_of_ids_is_left(tmp_path):
    drawn = torch.randint(50, (20, 11), generator=torch.Generator().manual_seed(0))
    drawn[[12, 17], 5], model = 50, nn.Embedding(50, 2)
    documents = [{"id": f"doc{n}", "text": Words().decode(x)} for n, x in enumerate(drawn.tolist())]

    def loop(documents=documents, tokenizer=Words()):  # noqa: B008
        for batch in DataLoader(drawn.flatten()[:208].view(-1, 16), 2):
            model(batch)

    (found,) = culprits(tmp_path, model, loop)
    assert found["keys"] == {"id": "doc12"}
    assert documents[12][found["source"]["column"]][found["source"]["offset"] :].startswith(
        "<tool>"
    )


def test_a_text_does_not_decide_between_two_records_with_the_same_ids(tmp_path):
    drawn = torch.randint(50, (20, 11), generator=torch.Generator().manual_seed(0))
    drawn[12, 5], model = 50, nn.Embedding(50, 2)
    documents = [{"id": f"doc{n}", "tokens": x} for n, x in enumerate(drawn.tolist())]
    documents.append({**documents[12], "id": "copy", "text": Words().decode(drawn[12].tolist())})

    def loop(documents=documents, tokenizer=Words()):  # noqa: B008
        for batch in DataLoader(drawn.flatten()[:208].view(-1, 16), 2):
            model(batch)

    assert culprits(tmp_path, model, loop) == [{"index": 8}]


@pytest.mark.parametrize("column", ["tokens", "text"])
def test_a_table_of_hugging_face_is_searched_too(tmp_path, column):
    datasets = pytest.importorskip("datasets")
    drawn = torch.randint(50, (20, 11), generator=torch.Generator().manual_seed(0))
    drawn[12, 5], model = 50, nn.Embedding(50, 2)
    stored = drawn.tolist() if column == "tokens" else [*map(Words().decode, drawn.tolist())]
    raw = datasets.Dataset.from_dict({"id": [f"doc{n}" for n in range(20)], column: stored})
    del stored  # or the value would be in two places
    blocks = datasets.Dataset.from_dict({"ids": drawn.flatten()[:208].view(-1, 16).tolist()})

    def loop(raw=raw, tokenizer=Words()):  # noqa: B008
        for batch in DataLoader(blocks.with_format("torch"), 2):
            model(batch["ids"])

    (found,) = culprits(tmp_path, model, loop)
    assert (found["index"], found["keys"]) == (8, {"id": "doc12"})
    assert (found["source"]["table"], found["source"]["row"]) == ("raw", 12)


def test_a_column_that_the_format_hides_names_the_row(tmp_path):
    datasets = pytest.importorskip("datasets")
    columns = {"id": [f"r{n}" for n in range(9)], "ids": [[n] for n in range(9)]}
    table, model = datasets.Dataset.from_dict(columns), nn.Embedding(8, 2)

    def loop():
        for batch in DataLoader(table.with_format("torch", ["ids"]), 3):
            model(batch["ids"])

    assert culprits(tmp_path, model, loop) == [{"index": 8, "keys": {"id": "r8"}}]
