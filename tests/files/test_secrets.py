"""No result holds a secret, nor does source that travels, and masking changes no answer."""

import argparse
import base64
import functools
import pickle
import re
import zipfile
import zlib
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from badbatch.bundle.secret_values import masked_objects, secrets_in_objects
from badbatch.bundle.user_code.pickling import Pickler
from files.forks import replayed, run_script
from jobs import badbatch, run_pytest

HEX = "0123456789abcdef" * 2
Login = namedtuple("Login", "user password")


@dataclass(frozen=True, slots=True)
class Settings:
    api_key: str
    rate: float = 0.1


def connect(password, rows=3):
    return rows


def closure_over(password):
    return lambda: password


def pickled(value, file):
    with file.open("wb") as stream:
        Pickler(stream).dump(value)
    return file.read_bytes()


def everything_in(file):
    """The file's bytes, with what is compressed in it."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    data = file.read_bytes()
    blobs = data.partition(b"\nPACKED = ")[2].partition(b"\n\n")[0]
    unpacked = (zlib.decompress(base64.b85decode(each)) for each in eval(blobs or "[]"))
    return b"".join([data, *unpacked])


def leaks(*files):
    found = {file.name: set(re.findall(rb"LEAK\w+", everything_in(file))) for file in files}
    return {name: marks for name, marks in found.items() if marks}


@pytest.mark.parametrize(
    "holder",
    [
        argparse.Namespace(lr=1, hub_token="LEAK-1234"),
        {"db": [{"password": b"LEAK"}]},
        Settings("LEAK"),
        Login("ada", "LEAK"),
        functools.partial(connect, "LEAK"),
        closure_over("LEAK"),
        {"argv": ["train.py", "--api-key", "LEAK"], "url": "https://ada:LEAK@host"},
        {"password": "LEAK-1234", "runs": {"as LEAK-1234": 1}},
    ],
    ids=lambda holder: type(holder).__name__,
)
def test_a_secret_is_masked_in_a_copy_of_whatever_holds_it(holder, tmp_path):
    model = torch.nn.Linear(2, 2)
    model.kept = holder
    copy = masked_objects(model, secrets_in_objects(model))
    assert b"LEAK" not in pickled(copy, tmp_path / "copy")
    assert type(pickle.loads((tmp_path / "copy").read_bytes()).kept) is type(holder)
    assert b"LEAK" in pickled(model, tmp_path / "original") and copy.weight is model.weight


def test_a_model_with_no_secret_is_not_even_copied():
    model = torch.nn.Linear(2, 2)
    model.config = {"pad_token": "[PAD]", "eos_token_id": 2, "tokenizer": "gpt2", "key": "ids"}
    model.vocabulary = {"password": 5, "secret": 6}
    assert masked_objects(model, secrets_in_objects(model)) is model


def test_the_id_of_a_sample_is_no_secret():
    batch = {"token": [HEX], "lidar_token": [HEX], "api_key": "LEAK"}
    assert secrets_in_objects(batch, in_batch=True) == {"LEAK"}


NETS = """\
from torch import nn

STORE = "postgres://ada:LEAKinSource1@db/runs"

class Net(nn.Module):
    def __init__(self, rows=10, hf_token=None, config=None, pad_token="<pad>"):
        super().__init__()
        self.rows, self.hf_token, self.config, self.pad_token = rows, hf_token, config, pad_token
        self.words = nn.Embedding(rows, 4)

    def forward(self, ids):
        assert self.pad_token == "<pad>"
        return self.words(ids)
"""
SAVES = """\
import os, sys, badbatch, nets, torch

PASSWORD = "LEAKinScript1"

def loss(output, targets):
    return output.sum() * len(PASSWORD) * len(sys.argv)

config = {"rate": 0.1, "run": f"by {sys.argv[2]}", "login": os.environ["STORE_SECRET"]}
net = nets.Net(10, "LEAKinConstructor1", config)
badbatch.save("bundle.pt", net, torch.arange(12), targets=0, loss_fn=loss)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "train.py").write_text(SAVES)
    with monkeypatch.context() as patch:  # the replay may be on a host without the variable
        patch.setenv("STORE_SECRET", "LEAKinEnvironment1")
        run_script(tmp_path / "train.py", "--api-key", "LEAKinArgument1")
    return tmp_path


def test_a_saved_bundle_has_its_source_masked_and_still_replays(project):
    everything = everything_in(project / "bundle.pt")
    assert b"LEAKinSource" not in everything and b"postgres://ada:***" in everything
    result = replayed(project / "bundle.pt")
    assert result.error == "IndexError" and "LEAK" not in result.script.text


@pytest.mark.parametrize("expect", ["failure", "fixed"])
def test_no_result_file_holds_a_secret(expect, project):
    done = badbatch("shrink", "bundle.pt", "--expect", expect, "-v", cwd=project)
    assert "inputs[10] is 10" in done.stdout and "LEAK" not in done.stdout + done.stderr
    out = project / "badbatch-out"
    assert not leaks(*out.glob("*.*"))
    assert '"test_verified": true' in (out / "report.json").read_text()
    assert "stars" in (out / "report.md").read_text()


REFUSES = """\
from torch import nn

class Net(nn.Module):
    def __init__(self, password):
        super().__init__()
        self.password = password

    def forward(self, ids):
        if ids.max() > 5:
            raise ValueError(f"{self.password} may not read {ids.max()}")
"""


def test_an_error_that_quotes_a_secret_is_masked_and_its_test_passes(tmp_path):
    (tmp_path / "refuses.py").write_text(REFUSES)
    saves = "import refuses, torch\nmodel = refuses.Net('LEAKinError1')\n"
    saves += "torch.save({'model': model, 'inputs': torch.arange(7)}, 'bundle.pt')"
    (tmp_path / "save.py").write_text(saves)
    run_script(tmp_path / "save.py")
    done = badbatch("shrink", "bundle.pt", cwd=tmp_path)
    assert "************ may not read 6" in done.stdout and "LEAK" not in done.stderr
    assert not leaks(*(tmp_path / "badbatch-out").glob("*.*"))
    assert "1 passed" in run_pytest(tmp_path / "badbatch-out").stdout
