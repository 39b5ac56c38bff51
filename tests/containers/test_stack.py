"""The services of docker-compose.yml, in the images that it builds."""

import io
import json

import httpx
import pytest
import torch
from torch import nn

from jobs import run_pytest
from service.harness import PATIENCE, bearer

pytestmark = pytest.mark.containers

BAD_ID = {"model": nn.Embedding(10, 2), "inputs": torch.tensor([1, 77, 3])}

# It needs a package of the team's, and fails only when it is compiled.
MISCOMPILED = """\
import einops, torch

class Lookup(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + (ids == 7) * 100 if torch.compiler.is_compiling() else ids)

def build():
    return torch.compile(Lookup(10, 2))
"""

# What Triton does at a first launch: it compiles the kernel, and then a launcher in C.
TRITON = """\
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

@triton.jit
def clear(cell):
    tl.store(cell, 0.0)

source = triton.compiler.ASTSource(clear, {"cell": "*fp32"})
assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
print(compile_module_from_src('''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }''', "launcher").__name__)
"""


@pytest.fixture(scope="module")
def user(stack):
    url, token = (
        f"http://127.0.0.1:{stack.settings['BADBATCH_PORT']}",
        stack.settings["BADBATCH_TOKEN"],
    )
    with httpx.Client(base_url=url, headers=bearer(token), timeout=PATIENCE, trust_env=False) as it:
        yield it


def shrink(user, bundle, device, **files):
    """POSTs a bundle, and polls until its job is done."""
    torch.save(bundle, saved := io.BytesIO())
    files["bundle"] = ("bundle.pt", saved.getvalue())
    posted = user.post("/v1/jobs", files=files, data={"device": device}).raise_for_status()
    for _ in range(10):
        job = user.get(posted.headers["Location"], params={"wait": 60}).json()
        if job["status"] not in ("queued", "running"):
            break
    assert job["status"] == "done", job
    return job


def download_test(user, job):
    return user.get(f"/v1/jobs/{job['id']}/files/test_reproducer.py").raise_for_status().text


def run_in(stack, service, text, *command):
    """Runs `python COMMAND FILE` in a service's container, on a file that holds `text`."""
    script = 'cd "$(mktemp -d)" && printf %s "$0" >test_it.py && HOME=$PWD python "$@" test_it.py'
    return stack.execute(service, "sh", "-c", script, text, *command)


def assert_compiles(user):
    bundle = {"model": "miscompiled:build", "inputs": torch.arange(10)}
    report = shrink(user, bundle, "cpu", code=("miscompiled.py", MISCOMPILED))["report"]
    assert "index out of bounds" in report["failure"]["message"], report  # as Inductor words it
    assert (report["axes"][0]["kept"], report["test_verified"]) == ([[7, 8]], True), report
    assert any("needs `torch.compile`" in note for note in report["notes"]), report["notes"]


def assert_locked_down(stack, service):
    status = stack.execute(service, "cat", "/proc/self/status")
    fields = dict(line.split(":\t", 1) for line in status.splitlines() if ":\t" in line)
    assert (fields["Uid"].split()[0], int(fields["CapBnd"], 16)) == ("1000", 0)
    assert fields["NoNewPrivs"] == "1"
    assert stack.execute(service, "findmnt", "-no", "OPTIONS", "/").startswith("ro,")


def assert_confined_as_a_worker(stack, service):
    assert_locked_down(stack, service)
    limit = "cat /sys/fs/cgroup/pids.max 2>/dev/null || cat /sys/fs/cgroup/pids/pids.max"
    assert stack.execute(service, "sh", "-c", limit) == "2048\n"
    routes = [
        line.split() for line in stack.execute(service, "cat", "/proc/net/route").splitlines()
    ]
    assert "00000000" not in [destination for _, destination, *_ in routes]  # no default route
    assert list(stack.inspect(service)["NetworkSettings"]["Networks"]) == [f"{stack.project}_jobs"]


def test_one_command_makes_private_secrets_and_healthy_services(stack):
    made = [value for name, value in stack.settings.items() if name.endswith(("TOKEN", "PASSWORD"))]
    assert len(set(made)) == 5 and min(map(len, made)) >= 32
    assert (stack.folder / ".env").stat().st_mode & 0o077 == 0
    for service in ("api", "worker", "postgres", "redis"):
        assert stack.inspect(service)["State"]["Health"]["Status"] == "healthy"
        assert stack.execute(service, "id", "-u") != "0\n"


def test_only_the_api_is_published_and_only_on_loopback(stack):
    listed = map(json.loads, stack.compose("ps", "--format", "json").splitlines())
    published = {
        (each["Service"], port["URL"])
        for each in listed
        for port in each["Publishers"] or ()
        if port["PublishedPort"]
    }
    assert published == {("api", "127.0.0.1")}


def test_the_api_is_locked_down_and_has_no_torch(stack):
    assert_locked_down(stack, "api")
    installed = stack.execute("api", "pip", "list", "--format", "freeze").splitlines()
    assert any(each.startswith("badbatch==") for each in installed)
    assert not [each for each in installed if each.startswith(("torch", "nvidia", "triton"))]


class TestTheCpuWorker:
    def test_it_is_confined(self, stack):
        assert_confined_as_a_worker(stack, "worker")

    def test_it_has_the_torch_that_env_names(self, stack):
        assert stack.settings["TORCH"] in stack.execute("worker", "pip", "freeze").splitlines()

    def test_post_poll_download_and_run(self, user, tmp_path):
        job = shrink(user, BAD_ID, "cpu")
        assert job["report"]["cause"] == "inputs[1] is 77; embedding takes 0 to 9"
        (tmp_path / "test_reproducer.py").write_text(download_test(user, job))
        assert "2 passed" in run_pytest(tmp_path).stdout

    def test_it_compiles_a_model_that_imports_a_package_of_the_team(self, user):
        assert_compiles(user)


def test_secrets_and_jobs_outlive_the_containers_and_a_move_to_the_bucket(stack, user):
    """The tests after this one run on the bucket."""
    job, settings = shrink(user, BAD_ID, "cpu"), stack.settings
    test_file = download_test(user, job)
    with (stack.folder / ".env").open("a") as file:
        file.write("COMPOSE_PROFILES=s3\nBADBATCH_STORAGE_URL=s3://badbatch\n")
    stack.compose("stop", "api")
    stack.compose("up", "--wait", "s3")
    stack.compose("run", "--rm", "--no-deps", "-T", "api", "move-data", "--data", "/data")
    stack.compose("down")
    stack.make_up()
    assert "with its data in s3://badbatch" in stack.compose("logs", "api")
    assert settings.items() <= stack.settings.items() and download_test(user, job) == test_file


class TestTheGpuWorker:
    @pytest.fixture(scope="class", autouse=True)
    def the_only_worker(self, stack):
        stack.compose("stop", "worker")
        stack.simulate_the_gpu()
        stack.compose("up", "--no-build", "--wait", "gpu-worker")
        yield
        stack.compose("stop", "gpu-worker")
        stack.compose("start", "worker")

    def test_it_is_confined(self, stack):
        assert_confined_as_a_worker(stack, "gpu-worker")

    def test_post_poll_download_and_run(self, stack, user):
        job = shrink(user, BAD_ID, "cuda")
        assert (job["report"]["device"], job["report"]["evidence"]) == ("cuda:0", "observed")
        assert "2 passed" in run_in(stack, "gpu-worker", download_test(user, job), "-m", "pytest")

    def test_inductor_compiles(self, user):
        assert_compiles(user)

    def test_triton_compiles(self, stack):
        assert run_in(stack, "gpu-worker", TRITON).endswith("launcher\n")
