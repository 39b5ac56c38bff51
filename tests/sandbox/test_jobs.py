"""Whole jobs in a real sandboxed engine."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from badbatch.output.results.files import RESULT_FILES
from badbatch_api.protocol import HeartbeatReply, PartInfo, Submission
from badbatch_worker.job import run_job
from badbatch_worker.kept_files import KeptFiles
from badbatch_worker.sandbox.preloader import NotPreloaded, Preloader
from badbatch_worker.sandbox.sandboxed_engine import SandboxedEngine

TABLE = """
import torch

class Table(torch.nn.Embedding):
    def forward(self, ids):
        {}
        return super().forward(ids)

def build():
    {}
    return Table(10, 4)
"""


@pytest.fixture(scope="module")
def preloader():
    with contextlib.closing(Preloader(["json", "no_such_package"], gpu=False)) as started:
        yield started


@pytest.fixture
def job(need, preloader):
    """Runs a model's source on ids with one bad value. Returns the result and its files."""
    need()

    def run(source, preloader=preloader):
        files, results = {}, []
        ids = torch.arange(64).remainder(10).index_fill(0, torch.tensor(41), 10)

        def download(part, path):
            path.write_text(source) if part.endswith(".py") else torch.save({"inputs": ids}, path)

        claim = SimpleNamespace(
            job_id="job",
            submission=Submission(name="b", bundle="b.pt", code=("net.py",), factory="net:build"),
            parts=dict.fromkeys(("b.pt", "net.py"), PartInfo(size=1, identity="0" * 64)),
            resume=None,
            heartbeat=lambda _: HeartbeatReply(cancel=False),
            download=download,
            upload=lambda name, file: files.update({name: file.read()}),
            end=results.append,
        )
        with SandboxedEngine("cpu", preloader) as engine:
            run_job(claim, engine, "cpu", KeptFiles(1))
        assert set(files) == set(RESULT_FILES), results
        return results[0], files

    return run


def test_the_engine_spawned_trials_and_the_pytest_file_are_confined(job, canary):
    trespass = f"__import__('os').system('echo reached > {canary}')"
    threads = "torch.set_num_threads(2)"  # rules out a fork
    threaded = "torch.ones(512, 512) @ torch.ones(512, 512)"
    report, _ = job(TABLE.format(f"{trespass}; {threaded}", f"{trespass}; {threads}"))
    assert (report.elements.after, report.test_verified) == (1, True), report.notes
    assert canary.read_text() == "secret"


def test_a_job_runs_on_the_oldest_landlock(job, old_kernel):
    old_kernel(1)
    is_oldest = "import os; assert 'TRITON_CACHE_MANAGER' in os.environ"
    with contextlib.closing(Preloader([], gpu=False)) as own:
        report, _ = job(TABLE.format("", is_oldest), own)
    assert (report.elements.after, report.test_verified) == (1, True), report.notes


def test_a_job_finds_nothing_of_the_one_before_or_of_their_parent(job):
    marks = "import os; torch.left = os.environ['LEFT'] = open('../left', 'w').name"
    job(TABLE.format("", marks))
    looks = (
        "import os; assert not (hasattr(torch, 'left') or 'LEFT' in os.environ); "
        "assert not os.path.exists('../left') and os.environ['HOME'] == os.getcwd(); "
        "assert 'Seccomp:\\t2' in open('/proc/self/status').read(); "
        "assert os.system(f'cat /proc/{os.getppid()}/environ')"
    )
    assert job(TABLE.format("", looks))[0].outcome == "shrunk"


def test_a_package_that_shares_memory_is_not_preloaded(need, tmp_path, monkeypatch):
    need()
    (tmp_path / "shares.py").write_text("import mmap; memory = mmap.mmap(-1, 4096)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with contextlib.closing(Preloader(["shares"], False)) as own, pytest.raises(NotPreloaded):
        SandboxedEngine("cpu", own)


def test_a_job_at_a_limit_keeps_its_result(job, monkeypatch):
    monkeypatch.setenv("BADBATCH_JOB_PROCESSES", "6")
    swarm = "import os, time; len(ids) < 64 and [os.fork() or time.sleep(60) for _ in range(8)]"
    report, files = job(TABLE.format(f"{swarm} and time.sleep(60)", ""))
    assert report.outcome == "shrunk"
    assert "process limit of 6" in report.notes[0]
    assert json.loads(files["report.json"])["notes"] == report.notes
    assert b"process limit of 6" in files["report.md"]
