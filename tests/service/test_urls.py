"""The commands read from and write to a real S3 server."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import badbatch as library
from badbatch.client.fetching import fetch
from badbatch.output.progress import ProgressLine
from badbatch.output.results.remote_folder import RemoteFolder
from jobs import badbatch
from service.harness import environment, eventually

TUTORIAL = Path(__file__).parents[2] / "examples/tutorial"
KILLED_AFTER_A_FAILURE = """
import os, signal, sys, threading, torch
assert "s3fs" not in sys.modules and threading.active_count() == 1
assert not open(f"/proc/self/task/{os.getpid()}/children").read()
os.environ["AWS_SECRET_ACCESS_KEY"] = "the script's own"
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.nn.functional.mse_loss(model(torch.tensor([[torch.nan]])), torch.ones(1, 1)).backward()
optimizer.step()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def url(bucket, monkeypatch):
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    return bucket.new_url()


@pytest.fixture
def command(bucket, tmp_path):
    (tmp_path / "tmp").mkdir()
    shutil.copytree(TUTORIAL, tmp_path / "project")
    env = environment(**bucket.variables, TMPDIR=str(tmp_path / "tmp"))
    return lambda *words, **more: badbatch(*words, cwd=tmp_path / "project", env=env | more)


@pytest.fixture
def names(bucket, url):
    def names(inner=""):
        root = f"{url.removeprefix('s3://')}/{inner}"
        found = (each.removeprefix(root) for each in bucket.files.find(root))
        return {each for each in found if not each.startswith(".badbatch/")}

    return names


def test_a_crash_is_in_the_bucket_when_the_command_ends(bucket, url, command, names, tmp_path):
    done = command("run", "-o", url, "train.py")
    captured = {"bundle.pt", "failures.jsonl", "test_regression.py"}
    results = {"report.json", "report.md", "minimal.pt", "test_reproducer.py"}
    assert names() == captured | results, done.stderr
    assert done.returncode == 1 and f"the results are now in {url}/." in done.stderr
    assert json.loads(bucket.files.cat_file(f"{url}/failures.jsonl"))["bundle"] == "bundle.pt"

    assert command("shrink", f"{url}/bundle.pt", "-o", url).returncode == 0
    assert command("scan", "-o", url, "train.py").returncode == 1
    assert {x for x in names() if "/" not in x} == captured | results | {"scan.json", "scan.log"}
    assert {Path(each).name for each in names("earlier/")} == results
    assert {*os.listdir(tmp_path / "project")} <= {*os.listdir(TUTORIAL)}


def test_a_finding_gets_out_of_a_job_that_is_killed(url, command, names, tmp_path):
    (tmp_path / "project/killed.py").write_text(KILLED_AFTER_A_FAILURE)
    done = command("run", "-o", url, "killed.py")
    assert done.returncode == -9, done.stderr
    assert eventually(lambda: names() == {"failures.jsonl", "first-bad-step.pt"})

    shutil.rmtree(next((tmp_path / "tmp").glob("badbatch-out-*")))
    done = command("run", "-o", url, "true")
    assert done.returncode == 0 and f"results are now in {url}/earlier/" in done.stderr
    assert len(names()) == len(names("earlier/")) == 2
    assert eventually(lambda: not [*(tmp_path / "tmp").glob("badbatch-out-*")])


def test_a_url_that_does_not_work_is_refused_before_the_job_starts(url, command, tmp_path):
    done = command("run", "-o", url, "touch", "ran", AWS_SECRET_ACCESS_KEY="wrong")
    assert done.returncode == 2 and f"{url} cannot be written to" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "project/ran").exists()
    for bundle, says in ((f"{url}/no.pt", "does not exist"), ("nope://a:LEAK@b/c?LEAK", "nope")):
        done = command("shrink", bundle)
        assert done.returncode == 2 and says in done.stderr and "LEAK" not in done.stderr


def test_the_library_does_not_take_a_url_for_a_folder(url):
    model = torch.nn.Linear(1, 1)
    for call in (library.shrink, library.capture):
        with pytest.raises(library.BadInput, match="must be a folder"):
            call(model, out=url)


@pytest.mark.parametrize("named", ["", "/m-00001-of-00002.safetensors"])
def test_of_a_checkpoint_only_what_is_read_is_downloaded(bucket, url, tmp_path, named):
    shards = {f"m-0000{n}-of-00002.safetensors": bytes([n]) for n in (1, 2)}
    for name, data in (shards | {"optimizer.pt": b"large", "config.json": b"{}"}).items():
        bucket.files.pipe_file(f"{url}/{name}", data)
    assert fetch(url + named, tmp_path, ProgressLine(None)).exists()
    fetched = {x.name: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}
    assert fetched == shards | ({} if named else {"config.json": b"{}"})


def test_no_run_replaces_the_file_of_another_or_of_the_user(bucket, url, names, tmp_path):
    def write(remote, text):
        (file := tmp_path / text).write_text(text)
        remote.update({"bundle.pt": file, "report.md": file}, ["bundle.pt", "report.md"], ())
        return remote

    def texts():
        return sorted(bucket.files.cat_file(f"{url}/{name}").decode() for name in names())

    together = [RemoteFolder(url, "run", time.time()) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        (first,) = (x for x in pool.map(write, together, "abcdef") if x.url == f"{url}/")
    assert texts() == sorted("abcdef" * 2)
    write(RemoteFolder(url, "run", time.time()), "g")
    assert write(first, "h").url != f"{url}/"  # it went on, while a later run took the folder
    assert bucket.files.cat_file(f"{url}/bundle.pt") == b"g" and texts() == sorted("abcdefgh" * 2)

    bucket.files.pipe_file(f"{url}/own/report.md", b"the user's")
    write(RemoteFolder(f"{url}/own", "run", time.time()), "i")
    assert (
        bucket.files.cat_file(f"{url}/own/report.md") == b"the user's" and len(names("own/")) == 3
    )
