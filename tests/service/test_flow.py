"""From POST to pytest file, through a real broker, worker and engine."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import torch

import position_table
from badbatch.output.results.files import RESULT_FILES
from badbatch_worker.job import choose_device
from service.harness import TOKENS, Command, Server, alive, environment, eventually, need

MODELS = b"""
import os, time, torch

def lookup():
    return torch.nn.Embedding(10, 2)

def slow():
    def model(x):
        time.sleep(0.2)
        if x.sum() >= 100:  # 100 scattered ones, so the search has minutes of work
            raise RuntimeError("too many")
    return model

def nosy():
    def model(x):
        raise RuntimeError(f"sees {[v for v in os.environ.values() if v.endswith('s-secret')]}")
    return model
"""


def saved(bundle):
    buffer = io.BytesIO()
    torch.save(bundle, buffer)
    return "bundle", "bundle.pt", buffer.getvalue()


def submit(server, factory, batch):
    bundle = saved({"model": f"models:{factory}", "inputs": (torch.tensor(batch),)})
    return server.submit(bundle, ("code", "models.py", MODELS))


def start_slow_job(server):
    job_id = submit(server, "slow", [1, 0] * 100)
    eventually(lambda: server.job(job_id)["progress"]["phase"] in ("shrinking", "done", "failed"))
    assert server.job(job_id)["status"] == "running"
    return job_id


def assert_shrinks(server):
    job = server.result(submit(server, "lookup", [1, 2, 77, 3]))
    assert job["status"] == "done", job
    assert job["report"]["elements"] == {"before": 4, "after": 1}


def assert_whole_flow(server, folder):
    code = ("code", "position_table.py", Path(position_table.__file__).read_bytes())
    job = server.result(server.submit(saved(position_table.build()), code))
    assert job["status"] == "done", job
    assert job["report"]["failure"]["module"] == position_table.BLAME
    assert job["report"]["elements"]["after"] == 1

    files = {name: server.user.get(url).content for name, url in job["files"].items()}
    archive = zipfile.ZipFile(io.BytesIO(files.pop("reproducer.zip")))
    assert {name: archive.read(name) for name in RESULT_FILES} == files
    assert json.loads(files["report.json"]) == job["report"]

    alone = folder / "alone"
    archive.extract("test_reproducer.py", alone)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=alone, capture_output=True)
    assert done.returncode == 0 and b" passed" in done.stdout, done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("flow"), "--device", "cpu") as server:
        yield server


def test_the_whole_flow_on_the_embedded_broker(server, tmp_path):
    assert_whole_flow(server, tmp_path)


def test_a_separate_worker_and_its_jobs_outlast_redis(tmp_path, redis):
    settings = TOKENS | {"BADBATCH_BROKER_URL": redis.url}
    with (
        Server(tmp_path, "--workers", 0, **settings) as server,
        Command(tmp_path, "worker", "--server", server.url, **settings) as worker,
    ):
        running = start_slow_job(server)
        redis.kill()
        unannounced = submit(server, "lookup", [1, 77])
        server.user.post(f"/v1/jobs/{running}/cancel")
        assert server.result(running)["report"]
        worker.expect("Couldn't ack")
        redis.start()
        assert server.result(unannounced)["status"] == "done"
        assert not (server.data / "broker.db").exists()
        assert worker.stop() == 0


def test_a_busy_worker_leaves_the_queue_to_an_idle_one(tmp_path, redis):
    with Server(tmp_path, "--workers", 2, BADBATCH_BROKER_URL=redis.url) as server:
        slow = start_slow_job(server)
        assert_shrinks(server)
        assert server.job(slow)["status"] == "running"


def test_a_batch_that_passes_is_done_with_only_the_reports(server):
    job = server.result(submit(server, "lookup", [1, 2]))
    assert (job["status"], job["report"]["outcome"]) == ("done", "not_reproduced")
    assert job["files"].keys() == {"report.json", "report.md", "reproducer.zip"}


def test_a_cut_off_bundle_fails_with_a_remedy(server):
    name, filename, content = saved({"inputs": torch.zeros(1000)})
    job = server.result(server.submit((name, filename, content[:500])))
    assert (job["status"], job["files"]) == ("failed", {})
    assert job["error"]["remedy"] and "badbatch-" not in job["error"]["message"]


def test_an_upload_does_not_inherit_the_tokens(server):
    job = server.result(submit(server, "nosy", [1]))
    assert "sees []" in job["report"]["failure"]["message"]


def test_cancel_keeps_the_best_so_far(server):
    job_id = start_slow_job(server)
    server.user.post(f"/v1/jobs/{job_id}/cancel")
    job = server.result(job_id)
    assert (job["status"], job["report"]["minimal"]) == ("cancelled", False)
    assert job["files"].keys() == {*RESULT_FILES, "reproducer.zip"}


def test_deleting_a_running_job_frees_its_worker(server):
    server.user.delete(f"/v1/jobs/{start_slow_job(server)}")
    assert_shrinks(server)


def test_a_job_outlives_its_engine_its_worker_and_serve(tmp_path):
    def running(attempt):
        job = server.job(job_id)
        return job["attempts"] == attempt and job["progress"]["phase"] == "shrinking"

    brisk = {"BADBATCH_LEASE_SECONDS": "4", "BADBATCH_SWEEP_SECONDS": "0.5"}
    with Server(tmp_path, **brisk) as server:
        worker = psutil.Process(int(server.expect(r"worker (\d+) takes jobs")[1]))
        (preloaded,) = (child for child in worker.children() if "preloaded" in str(child.cmdline()))
        preloaded.kill()
        eventually(lambda: not alive([preloaded]))
        job_id = start_slow_job(server)
        worker.kill()
        eventually(lambda: running(2))
        family = [psutil.Process(server.process.pid), *server.descendants()]
        for process in family[:2]:
            process.kill()
        eventually(lambda: not alive(family))
    with Server(tmp_path, **brisk) as server:
        eventually(lambda: running(3))
        server.user.post(f"/v1/jobs/{job_id}/cancel")
        assert server.result(job_id)["report"]["outcome"] == "shrunk"


def test_a_job_resumes_after_its_engine_is_killed_and_its_folder_is_lost(tmp_path):
    def running(attempt):
        job = server.job(job_id)
        return job["attempts"] == attempt and job["progress"]["phase"] == "shrinking"

    (temporary := tmp_path / "tmp").mkdir()
    with Server(tmp_path, TMPDIR=str(temporary)) as server:
        job_id = start_slow_job(server)
        preloaded = next(x for x in server.descendants() if "preloaded" in str(x.cmdline()))
        preloaded.children()[0].kill()
        eventually(lambda: running(2))
        temporary.rename(tmp_path / "gone")
        eventually(lambda: running(3))
        server.user.post(f"/v1/jobs/{job_id}/cancel")
        assert server.result(job_id)["report"]["outcome"] == "shrunk"


def test_a_job_that_is_running_at_shutdown_is_queued_again(tmp_path):
    with Server(tmp_path) as server:
        job_id = start_slow_job(server)
        family = server.descendants()
        assert server.stop() == 0
        assert eventually(lambda: not alive(family))
    with Server(tmp_path, "--workers", 0) as server:
        job = server.job(job_id)
        assert (job["status"], job["attempts"]) == ("queued", 0)


def test_the_demo(tmp_path):
    need("curl")
    demo = Path(__file__).parents[2] / "examples" / "demo.sh"
    env = environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(["bash", demo], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
    assert (tmp_path / "badbatch-out" / "demo" / "test_reproducer.py").exists()


@pytest.mark.parametrize(
    ("asked", "own", "chosen"),
    [
        ("auto", "auto", "auto"),
        ("auto", "cpu", "cpu"),
        ("auto", "cuda:1", "cuda:1"),
        ("cuda", "cuda:1", "cuda:1"),
        ("cuda:0", "cuda:1", "cuda:1"),
        ("cpu", "cuda:1", "cpu"),
        ("cuda", "cpu", "cuda"),
    ],
)
def test_the_choice_of_device(asked, own, chosen):
    assert choose_device(asked, own) == chosen
