"""Such files from end to end, by command and by HTTP."""

import gzip
import io
import json
import pickle
import resource
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from files import test_save, test_scripts
from files.forks import replayed
from files.tagger import IDS, trained
from jobs import badbatch, run_pytest
from service.harness import Server

CAUSE = "inputs[1, 1] is 10; table (Embedding) takes 0 to 9"
# A fork has no thread pool, so after this each trial process loads for itself.
STARTS_THREADS = "import torch\ntorch.set_num_threads(2)\nWORDS = 10\n"


def assert_verified(report):
    cause = report["cause"].replace("(Table)", "(Embedding)")  # the saved project has a subclass
    assert (cause, report["test_verified"]) == (CAUSE, True), report["notes"]


def shrunk(folder, *arguments):
    (folder / "elsewhere").mkdir()
    done = badbatch("shrink", *arguments, "-o", folder / "out", "--json", cwd=folder / "elsewhere")
    assert done.returncode == 0, done.stderr
    assert_verified(report := json.loads(done.stdout))
    return report


def test_a_scripts_class_keeps_its_name_and_the_test_sees_a_fix(tmp_path):
    script = tmp_path / "train.py"
    bundle = test_scripts.trained_by(script, test_scripts.PLAIN.encode())
    report = shrunk(tmp_path, bundle, "--code", script, "--expect", "fixed")
    assert report["failure"]["line"] == f"train.py:{test_scripts.LINE}"
    assert b"c__main__\nNet\n" in (tmp_path / "out/minimal.pt").read_bytes()
    script.write_text(test_scripts.PLAIN.replace("table(ids)", "table(ids % 10)"), encoding="utf-8")
    done = run_pytest(tmp_path, "out/test_reproducer.py")
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / "trained").exists()


def test_embedded_code_reaches_a_spawned_process_and_minimal_pt(tmp_path, monkeypatch):
    monkeypatch.setitem(test_save.PROJECT, "nets/sizes.py", STARTS_THREADS)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # saving runs in a fork
    report = shrunk(tmp_path, test_save.saved_by_project(tmp_path))
    assert "From step 12." in report["notes"]
    again = replayed(tmp_path / "out/minimal.pt", look=lambda each: each.stored["inputs"].numel())
    assert (again.error, again.line, again.seen) == ("IndexError", test_save.LINE, 1)


def test_a_dill_pickle_that_lacks_a_global_asks_for_its_script(tmp_path):
    test_scripts.trained_by(tmp_path / "train.py", test_scripts.PLAIN.encode())
    done = badbatch("shrink", "dill.pkl", "--json", cwd=tmp_path)
    assert done.returncode == 2
    assert "name 'args' is not defined.\nAdd that script with `--code`" in done.stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--workers", 1) as server:
        yield server


def assert_job_verified(server, *parts, **texts):
    job = server.result(server.submit(*parts, **texts))
    assert job["status"] == "done", job["error"]
    assert_verified(job["report"])


def test_a_saved_bundle_needs_no_other_part(server, tmp_path):
    content = gzip.compress(test_save.saved_by_project(tmp_path).read_bytes())
    assert_job_verified(server, ("bundle", "upload", content))


def test_a_dill_pickle_with_its_script(server, tmp_path):
    test_scripts.trained_by(tmp_path / "train.py", test_scripts.PLAIN.encode())
    assert_job_verified(
        server,
        ("bundle", "upload", (tmp_path / "dill.pkl").read_bytes()),
        ("code", "train.py", (tmp_path / "train.py").read_bytes()),
    )


def test_an_array_with_a_model_file_and_safetensors(server):
    model = torch.nn.Sequential()
    model.add_module("table", trained().table)
    np.save(inputs := io.BytesIO(), IDS.numpy())
    assert_job_verified(
        server,
        ("bundle", "upload", inputs.getvalue()),
        ("model", "upload", pickle.dumps(model)),
        ("state", "upload", safetensors.torch.save({"module.table.weight": torch.ones(10, 4)})),
    )


PARSES_ARGUMENTS = """\
import argparse
arguments = argparse.ArgumentParser().parse_args()

def model(ids):
    if 10 in ids:
        raise ValueError(b"caf\\xe9.txt is bad".decode(errors="surrogateescape"))

def build():
    return model
"""


def test_a_module_that_parses_arguments_and_a_message_that_is_not_utf8(tmp_path):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr(".DS_Store", "")
        archive.writestr("project/parses.py", PARSES_ARGUMENTS)
    torch.save(IDS, tmp_path / "batch.pt")
    done = badbatch("shrink", "batch.pt", "--code=code.zip", "--model=parses:build", cwd=tmp_path)
    assert "caf\N{REPLACEMENT CHARACTER}.txt is bad" in done.stdout, done.stderr
    assert "passes while the failure is there\nNext" in done.stdout


def test_no_room_for_the_results_is_said_so(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    torch.save({"model": torch.nn.Embedding(10, 100_000), "inputs": IDS}, tmp_path / "bundle.pt")
    done = badbatch("shrink", "bundle.pt", cwd=tmp_path, preexec_fn=limit_files)
    assert done.returncode == 2 and "The results cannot be written to" in done.stderr
