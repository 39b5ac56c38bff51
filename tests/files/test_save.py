"""`badbatch.save`: the bundle replays after the project is gone."""

import json
import linecache
import shutil
import sys
import threading
import types
import zipfile
from pathlib import Path

import numpy.random._common
import pytest
import torch
from torch import nn

import badbatch
from badbatch.bundle.record import Record, record_in
from badbatch.bundle.saving import write
from badbatch.contract.errors import BadInput
from files.forks import in_fork, line_with, refusal, replayed, run_script
from files.tagger import IDS

SCRIPT = """\
import argparse, badbatch, sys
from dataclasses import dataclass

import torch
from torch.nn import *

import secrets_of_mine
from nets.table import Table


@dataclass
class Config:
    width: int


config = Config(int(sys.argv[1]))
SHIFT = int(sys.argv[1]) - 4
corpus = list(range(100_000))

if __name__ == "__main__":

    class Net(Module):
        def __init__(self, width=config.width):
            super().__init__()
            self.table, self.rows = Table(width), len(corpus)

        def forward(self, ids):
            return self.table(ids + SHIFT) * scale

    scale = torch.ones(1)
    bundle = {"model": Net(), "inputs": torch.tensor([[1, 2, 3], [4, 10, 6]])}
    badbatch.save(bundle, "../bundle.pt", notes=["From step 12."])
    loss_fn = lambda output, targets: functional.cross_entropy(output[:, 0], targets + SHIFT)
    ids, labels = torch.ones(2, 3, dtype=torch.long), torch.tensor([0, 4])
    badbatch.save("../loss.pt", Net(), ids, targets=labels, loss_fn=loss_fn)
"""
TABLE = """\
import badbatch
from torch import nn

from . import sizes


class Table(nn.Embedding):
    def __init__(self, width):
        super().__init__(sizes.WORDS, width)

    def forward(self, ids):
        import late

        return super().forward(late.same(ids))
"""
PROJECT = {
    "train.py": SCRIPT,
    "secrets_of_mine.py": "KEY = 'not for the worker'",
    "late.py": "def same(ids): return ids",
    "nets/__init__.py": "",
    "nets/sizes.py": "WORDS = 10",
    "nets/table.py": TABLE,
    "nets/unused.py": "",
}
LINE = f"table.py:{line_with('late.same', TABLE)}"


def saved_by_project(folder):
    for name, text in PROJECT.items():
        (folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "project" / name).write_text(text)
    run_script(folder / "project/train.py", "4")
    shutil.rmtree(folder / "project")
    return folder / "bundle.pt"


def record_of(path):
    with zipfile.ZipFile(path) as archive:
        return record_in(archive)


def test_it_replays_without_the_project(tmp_path):
    result = replayed(saved_by_project(tmp_path))
    assert (result.error, result.line, result.torch_version) == (
        "IndexError",
        LINE,
        torch.__version__,
    )
    assert result.notes == ("From step 12.",)


def test_only_what_is_needed_is_embedded(tmp_path):
    bundle = saved_by_project(tmp_path)
    record = record_of(bundle)
    names = [source.file for source in record.sources]
    assert names == ["late.py", "nets/__init__.py", "nets/sizes.py", "nets/table.py"]
    text = "".join(source.text for source in (*record.sources, record.script))
    assert not [word for word in ("badbatch", "secrets", "argv") if word in text]
    assert replayed(bundle, look=lambda each: list(each.stored["globals"])).seen == ["scale"]


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize(
    "loading", ["from fast import _common", "torch.ops.load_library(__path__[0] + '/{}')"]
)
def test_an_installed_package_with_compiled_code_is_not_embedded(tmp_path, is_installed, loading):
    binary = Path(numpy.random._common.__file__)  # any extension that imports under another path
    (package := tmp_path / "fast").mkdir()
    shutil.copy(binary, package)
    (package / "__init__.py").write_text(
        f"import torch\n{loading.format(binary.name)}\nclass Net(torch.nn.Identity): pass\n"
    )
    if is_installed:
        (tmp_path / "fast-1.dist-info").mkdir()
        (tmp_path / "fast-1.dist-info/METADATA").write_text("Name: fast\nVersion: 1\n")
        (tmp_path / "fast-1.dist-info/top_level.txt").write_text("fast\n")
    (script := tmp_path / "train.py").write_text(
        "import badbatch, fast, torch\nbadbatch.save('bundle.pt', fast.Net(), torch.ones(1))\n"
    )
    run_script(script)
    names = [source.file for source in record_of(tmp_path / "bundle.pt").sources]
    assert names == ([] if is_installed else ["fast/__init__.py"])


def test_a_lambda_is_saved_as_source(tmp_path):
    bundle = saved_by_project(tmp_path).with_name("loss.pt")
    assert b"cloudpickle" not in bundle.read_bytes()
    result = replayed(bundle)
    assert (result.error, result.line) == ("IndexError", f"train.py:{line_with('lambda', SCRIPT)}")


STEP = """\
import collections, torch, badbatch
Batch = collections.namedtuple("Batch", "ids")
model = torch.nn.Embedding(10, 2)

@badbatch.guard()
def step(given, batch):
    assert given is model
    model(batch.ids)

badbatch.save("bundle.pt", model, Batch(torch.tensor([10])), step=step)
"""


def test_a_step_shares_the_scripts_globals_with_the_bundle(tmp_path):
    (tmp_path / "train.py").write_text(STEP)
    run_script(tmp_path / "train.py")
    assert not record_of(tmp_path / "bundle.pt").has_bytecode
    result = replayed(tmp_path / "bundle.pt")
    assert (result.error, result.line) == ("IndexError", "train.py:8")


def test_given_code_outranks_the_embedded_copy(tmp_path):
    bundle = saved_by_project(tmp_path)
    (tmp_path / "late.py").write_text("def same(ids): return ids % 10")
    assert replayed(bundle, sources=[tmp_path / "late.py"]).error is None


@pytest.mark.parametrize("has_history", [True, False])
def test_a_notebooks_class_is_source_if_its_cells_are_known(tmp_path, has_history):
    cells = [
        "import torch, badbatch",
        "class Net(torch.nn.Module): pass",
        "class Net(torch.nn.Module):\n    def forward(self, ids): return torch.ones(10)[ids]",
        f"badbatch.save({str(tmp_path / 'bundle.pt')!r}, Net(), torch.tensor([10]))",
    ]

    def run_cells():
        notebook = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(notebook).update({"In": ["", *cells]} if has_history else {})
        linecache.clearcache()
        for number, cell in enumerate(cells):
            exec(compile(cell, f"<cell {number}>", "exec"), vars(notebook))

    in_fork(run_cells)
    record = record_of(tmp_path / "bundle.pt")
    assert (bool(record.script), record.has_bytecode) == (has_history, not has_history)
    assert replayed(tmp_path / "bundle.pt").error == "IndexError"


def test_plain_torch_load_opens_it_and_the_live_model_is_untouched(tmp_path):
    model = nn.DataParallel(nn.Embedding(10, 2))
    weight = model.module.weight
    path = badbatch.save(str(tmp_path / "new/bundle.pt"), model=model, inputs=IDS)
    assert torch.load(path, weights_only=False)["model"].weight.equal(weight)
    assert model.module.weight is weight


def test_a_batch_leaves_behind_the_data_that_it_was_sliced_from(tmp_path):
    batch = torch.arange(100_000)[50:54]
    path = badbatch.save(tmp_path / "bundle.pt", nn.Identity(), {"input": batch})
    saved = torch.load(path, weights_only=False)["inputs"]["input"]
    assert saved.equal(batch)
    assert saved.untyped_storage().nbytes() == batch.nbytes


def test_other_versions_are_noted(tmp_path):
    record = Record(versions={"torch": "1.13.1+cu117", "not_installed": "1"})
    path = write({"model": nn.Identity(), "inputs": IDS}, tmp_path / "bundle.pt", record)
    (note,) = replayed(path).notes
    assert note.endswith(f"other versions: torch 1.13.1+cu117 ({torch.__version__} here).")


FORMAT_1 = {
    "format": 1,
    "sources": [{"file": "kept.py", "text": "def build(): return lambda ids: [][0]"}],
    "script": None,
    "versions": {},
    "notes": ["A note."],
    "has_bytecode": False,
}


def with_record(path, record):
    torch.save({"model": "kept:build", "inputs": IDS}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/badbatch.json", json.dumps(record))
    return path


def test_the_first_format_opens_and_a_later_one_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "bundle.pt"
    result = replayed(with_record(path, FORMAT_1 | {"added_later": 1}))
    assert (result.line, result.notes) == ("kept.py:1", ("A note.",))
    assert "Upgrade badbatch" in refusal(with_record(path, FORMAT_1 | {"format": 2}))
    old = FORMAT_1 | {"has_bytecode": True, "versions": {"python": "3.8.1"}}
    assert "bytecode of Python 3.8.1" in refusal(with_record(path, old))
    outside = FORMAT_1 | {"sources": [{"file": "../kept.py", "text": ""}]}
    assert "'../kept.py'" in refusal(with_record(path, outside))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"labels": IDS}, "no key `labels`"),
        ({"inputs": None}, "no `inputs`"),
        ({"loss_fn": nn.MSELoss()}, "no `targets`"),
        ({"targets": threading.Lock()}, "`targets` cannot be pickled"),
    ],
)
def test_a_bad_call_is_explained(tmp_path, keys, words):
    with pytest.raises(BadInput, match=words):
        badbatch.save(tmp_path / "bundle.pt", **{"model": nn.Identity(), "inputs": IDS, **keys})
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    (tmp_path / "bundle.pt").write_text("earlier")
    monkeypatch.setattr(Record, "append_to", disk_full)
    with pytest.raises(OSError, match="No space"):
        badbatch.save(tmp_path / "bundle.pt", nn.Identity(), IDS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
