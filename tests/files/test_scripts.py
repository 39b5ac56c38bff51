"""A class that was pickled as `__main__.Net`, with its script as the code."""

import codecs
import textwrap

import pytest
import torch

from badbatch.bundle.user_code.parsed_script import ParsedScript
from files.forks import line_with, refusal, replayed, run_script

DEFINITIONS = """\
import argparse
import pathlib

import cloudpickle, dill, torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.add_argument("--scale", type=int, default=2)
args = parser.parse_args()
WORDS = 10


class Net(nn.Module):
    def __init__(self, words=WORDS):
        super().__init__()
        self.table = nn.Embedding(words, len(rows))

    def forward(self, ids):  # déjà vu
        ids = F.relu(ids) * args.scale // 2
        return self.table(ids)

    def report(self):
        return history, len(rows)


def train(model):
    pathlib.Path(__file__).with_name("trained").touch()
    model(torch.tensor([1])).sum().backward()


"""
TRAINING = """\
rows = pathlib.Path(args.data).read_text().split()
model = Net()
history = train(model)
bundle = {"model": model, "inputs": torch.tensor([[1, 2, 3], [4, 10, 6]])}
torch.save(bundle, "bundle.pt")
pathlib.Path("dill.pkl").write_bytes(dill.dumps(bundle))
pathlib.Path("cloud.pkl").write_bytes(cloudpickle.dumps(bundle))
"""
PLAIN = DEFINITIONS + TRAINING
GUARDED = DEFINITIONS + 'if __name__ == "__main__":\n' + textwrap.indent(TRAINING, "    ")
LINE = line_with("self.table(ids)", PLAIN)


def trained_by(script, content):
    script.write_bytes(content)
    (script.parent / "rows.txt").write_text("a b c")
    run_script(script, "--data", "rows.txt")
    (script.parent / "trained").unlink()
    return script.parent / "bundle.pt"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.py", PLAIN.encode()),
        ("train.py", GUARDED.encode()),
        ("01 train-v2.py", PLAIN.encode()),
        ("train", PLAIN.encode()),
        ("train.py", codecs.BOM_UTF8 + PLAIN.encode()),
        ("train.py", PLAIN.replace("\n", "\r\n").encode()),
        (
            "train.py",
            PLAIN.replace("import argparse\nimport", "# coding: latin-1\nimport argparse,").encode(
                "latin-1"
            ),
        ),
    ],
    ids=["plain", "guarded", "odd name", "no suffix", "bom", "crlf", "latin-1"],
)
def test_only_the_definitions_run(tmp_path, name, content):
    bundle = trained_by(tmp_path / name, content)
    result = replayed(bundle, sources=[tmp_path / name])
    assert (result.error, result.line) == ("IndexError", f"{name.removesuffix('.py')}.py:{LINE}")
    assert "train(" not in result.script.text
    assert any("have their defaults" in note for note in result.notes)


@pytest.mark.parametrize("file", ["dill.pkl", "cloud.pkl"])
def test_a_class_that_was_pickled_by_value(tmp_path, file):
    trained_by(tmp_path / "train.py", PLAIN.encode())
    sources = [tmp_path / "train.py"] if file == "dill.pkl" else []
    result = replayed(tmp_path / file, sources=sources)
    assert (result.error, result.line.partition(":")[2]) == ("IndexError", str(LINE))


def test_the_script_is_found_in_a_folder_unless_two_define_the_class(tmp_path):
    bundle = trained_by(tmp_path / "train.py", PLAIN.encode())
    (tmp_path / "legacy.py").write_text("print 'not for this Python'")
    assert replayed(bundle, sources=[tmp_path]).line == f"train.py:{LINE}"
    (tmp_path / "evaluate.py").write_text("class Net: pass")
    assert "evaluate.py and train.py" in refusal(bundle, sources=[tmp_path])
    assert replayed(bundle, sources=[tmp_path / "train.py", tmp_path]).line == f"train.py:{LINE}"


def test_a_factory_in_the_script(tmp_path):
    script = "import torch\ndef build(): return torch.nn.Embedding(10, 2)\nraise SystemExit"
    (tmp_path / "train.py").write_text(script)
    torch.save(torch.tensor([10]), tmp_path / "ids")
    result = replayed(tmp_path / "ids", sources=[tmp_path / "train.py"], model="__main__:build")
    assert result.error == "IndexError"


def test_a_text_under_the_main_guard_keeps_its_indentation():
    source = 'if __name__ == "__main__":\n    PROMPT = """Q:\n    A:"""\n'
    script = ParsedScript(source)
    exec(script.statement(script.bindings["PROMPT"][0]).text, scope := {})
    assert scope["PROMPT"] == "Q:\n    A:"


def test_without_the_script_the_message_asks_for_it(tmp_path):
    message = refusal(trained_by(tmp_path / "train.py", PLAIN.encode()))
    assert "`__main__.Net`" in message
    assert "--code" in message


def test_a_missing_package_of_the_script_is_named(tmp_path):
    bundle = trained_by(tmp_path / "train.py", PLAIN.encode())
    (tmp_path / "train.py").write_text("import absent\nclass Net(absent.Base): pass")
    assert "install `absent`" in refusal(bundle, sources=[tmp_path / "train.py"])
