"""Small files that the code opens travel with it, and secrets never do."""

import subprocess
import sys
import zipfile

import pytest

from badbatch.bundle.record import record_in
from badbatch.bundle.user_code.data_files import why_it_stays
from jobs import badbatch

NET = """\
import json
from pathlib import Path

from torch import nn

HERE = Path(__file__).parent
VOCABULARY = json.loads((HERE / "vocab.json").read_text())
KEY = (HERE / "keys.txt").read_text() if (HERE / "keys.txt").exists() else None

class Net(nn.Embedding):
    def __init__(self):
        super().__init__(len(VOCABULARY), 2)
"""
SAVES = "import badbatch, net, torch; badbatch.save('../bundle.pt', net.Net(), torch.arange(3))"
FILES = {"net.py": NET, "vocab.json": '{"token": 0, "password": 1}', "keys.txt": "hunter2"}


@pytest.mark.parametrize(
    ("name", "text", "stays"),
    [
        ("vocab.json", '{"secret": 17, "pad_token": "[PAD]", "token": 5}', False),
        ("tokenizer_config.json", '{"token": null}', False),
        ("config.yaml", "width: 8\napi_key: abcd1234", True),
        ("config.yaml", "database: postgres://me:hunter2@db/x", True),
        ("notes.txt", "hf_" + "a" * 30, True),
        (".env", "A=1", True),
        ("credentials.json", "{}", True),
        ("table.csv", "1," * (1 << 20), True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_which_files_stay(name, text, stays, tmp_path):
    (tmp_path / name).write_text(text)
    assert bool(why_it_stays(tmp_path / name, tmp_path)) == stays


def test_a_saved_bundle_takes_what_its_code_opened(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name, text in (FILES | {"unread.json": '"unread"'}).items():
        (project / name).write_text(text)
    subprocess.run([sys.executable, "-B", "-c", SAVES], cwd=project, check=True)
    project.rename(tmp_path / ".gone")
    with zipfile.ZipFile(tmp_path / "bundle.pt") as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert b"hunter2" not in everything and b"unread" not in everything
    done = badbatch("shrink", "bundle.pt", cwd=tmp_path)
    assert "inputs[2] is 2" in done.stdout and "passes while" in done.stdout, done.stderr
    assert "travel with it: vocab.json" in done.stdout and "keys.txt" in done.stdout


SAVES_WITHOUT_THREADS = f"""\
import threading

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

threading.Thread.start = refuse
{SAVES}
"""


def test_the_files_are_found_where_python_starts_no_more_threads(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (project / name).write_text(text)
    subprocess.run([sys.executable, "-B", "-c", SAVES_WITHOUT_THREADS], cwd=project, check=True)
    with zipfile.ZipFile(tmp_path / "bundle.pt") as archive:
        assert "vocab.json" in [each.file for each in record_in(archive).sources]
        assert not any(bytes(project) in archive.read(name) for name in archive.namelist())
