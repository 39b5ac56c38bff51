"""The service with a worker on a GPU, and with a GPU that is visible and unusable."""

import io
import shutil
import subprocess
import sys

import pytest
import torch

from jobs import run_pytest
from service.harness import BADBATCH, PATIENCE, Command, Server, run_demo

pytestmark = pytest.mark.gpu

for module in ("celery", "fastapi", "py_landlock", "pydantic_settings"):
    pytest.importorskip(module, reason='needs the service: pip install ".[server]"')

from badbatch_worker.devices import reserve  # noqa: E402
from badbatch_worker.sandbox import procfs  # noqa: E402

OLD_DRIVER = {"CUDA_FAKE_OLD_DRIVER": "1"}


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    """GPUs are reserved through files in TMPDIR, and tests run side by side."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def shrink(server, **options):
    bundle = io.BytesIO()
    torch.save({"model": torch.nn.Embedding(10, 2), "inputs": torch.tensor([1, 77, 3])}, bundle)
    job = server.result(server.submit(("bundle", "bundle.pt", bundle.getvalue()), **options))
    assert job["status"] == "done", job
    report = job["report"]
    assert report["cause"] == "inputs[1] is 77; embedding takes 0 to 9"
    assert (report["evidence"], report["test_verified"]) == ("observed", True), report["notes"]
    return job


def test_post_poll_and_download_on_a_sandboxed_gpu(tmp_path):
    with Server(tmp_path) as server:
        server.expect(r"uploads are sandboxed; layers that hold: .*cuda;")
        server.expect("takes jobs .* on cuda:0")
        job = shrink(server)
        test_file = server.file(job["id"], "test_reproducer.py").raise_for_status().content
    assert job["report"]["device"] == "cuda:0"
    (alone := tmp_path / "alone").mkdir()
    (alone / "test_reproducer.py").write_bytes(test_file)
    done = run_pytest(alone)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


@pytest.mark.simulated
def test_a_worker_takes_the_gpu_that_is_free(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_FAKE_GPUS", "2")
    contexts = tmp_path / "contexts.log"
    contexts.touch()
    with reserve("cuda:0"), Server(tmp_path, CUDA_FAKE_LOG=str(contexts)) as server:
        server.expect("takes jobs .* on cuda:1")
        assert shrink(server, device="cuda")["report"]["device"] == "cuda:1"
        assert contexts.read_text() == ""  # finding the GPUs, outside the sandbox, made none
        with reserve("auto") as third:
            assert third.device == "cpu"


@pytest.mark.simulated
def test_with_an_old_driver_auto_falls_back_to_the_cpu(tmp_path):
    with Server(tmp_path, **OLD_DRIVER) as server:
        server.expect(r"WARNING this worker falls back to the CPU.*too old.*needs driver 580")
        assert shrink(server)["report"]["device"] == "cpu"


@pytest.mark.simulated
def test_with_an_old_driver_cuda_is_a_setup_error(tmp_path):
    with Command(tmp_path, "serve", "--port", 0, "--device", "cuda", **OLD_DRIVER) as serve:
        assert serve.process.wait(PATIENCE) == 2
    assert serve.output.startswith("badbatch: The NVIDIA driver is too old")


@pytest.mark.simulated
def test_with_an_old_driver_the_demo_warns_and_runs_on_the_cpu(tmp_path):
    done = run_demo(tmp_path, **OLD_DRIVER)
    assert done.returncode == 0, done.stderr
    assert "with a worker on cpu" in done.stdout and "needs driver 580" in done.stdout


@pytest.fixture
def unprotected_root():
    """The launcher for a root that can write /proc/sys, and cannot mount it read-only."""
    if not (procfs.exposed_settings() and shutil.which("setpriv")):
        pytest.skip("needs root, a writable /proc/sys and setpriv")
    return ["setpriv", "--bounding-set", "-sys_admin", "--inh-caps", "-sys_admin"]


@pytest.mark.simulated
def test_a_gpu_that_fails_in_the_sandbox_is_released(tmp_path, unprotected_root):
    script = """
import fcntl, sys
from badbatch_worker.devices import reserve
with reserve("auto") as reservation, open(sys.argv[1]) as lock:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print(reservation.device, reservation.layers.confined)
"""
    command = [*unprotected_root, sys.executable, "-c", script, tmp_path / "badbatch.gpu-0.lock"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "cpu True\n", done.stderr
    assert "falls back to the CPU" in done.stderr and "/proc/sys is writable" in done.stderr


@pytest.mark.simulated
def test_a_gpu_that_fails_in_the_sandbox_ends_serve(tmp_path, unprotected_root):
    serve = [BADBATCH, "serve", "--port", "0", "--device", "cuda"]
    done = subprocess.run(
        [*unprotected_root, *serve], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    cause, remedy = done.stderr.splitlines()[-2:]
    assert done.returncode == 2 and "ended with status" not in done.stderr
    assert cause.startswith("badbatch: cuda:0 does not work inside the sandbox.")
    assert remedy.startswith("Run badbatch as a user other than root")
