"""`badbatch doctor` with no GPU, and the explanations of a GPU that does not work."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from badbatch import __version__
from badbatch.cli.service import try_sandbox
from badbatch.client.doctor import anonymous, examine
from badbatch.cuda import gpus
from jobs import badbatch


@pytest.fixture
def install_torch(tmp_path, monkeypatch):
    """Puts a build of torch on the path of children. It has a version, and cannot be imported."""

    def install(version, cuda=None, hip=None):
        package = tmp_path / "ada-env" / "torch"
        package.mkdir(parents=True)
        (package / "version.py").write_text(f"__version__ = {version!r}; {cuda = }; {hip = }")
        (package / "__init__.py").write_text("raise ImportError(f'{__path__[0]}/lib.so is cut')")
        monkeypatch.setenv("PYTHONPATH", str(package.parent))

    return install


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_job_runs_on_the_cpu(tmp_path):
    done = badbatch("doctor", "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    assert (found["badbatch"], found["torch"]["version"]) == (__version__, torch.__version__)
    assert [(each["device"], each["works"]) for each in found["devices"]] == [("cpu", True)]
    layers = {*found["sandbox"]["holding"], *found["sandbox"]["missing"]}
    assert layers == {"privileges", "files", "network", "syscalls", "signals"}
    assert found["cuda_problem"] is None
    assert not list(tmp_path.iterdir())


def test_it_needs_neither_the_server_extra_nor_torch_in_its_own_process():
    hide = "import sys; sys.modules['py_landlock'] = None"
    check = "status = main(['doctor']); assert 'torch' not in sys.modules; sys.exit(status)"
    done = python(f"{hide}; from badbatch.cli import main; {check}")
    assert (done.returncode, done.stderr) == (0, "")
    assert "`server` extra" in " ".join(done.stdout.split())
    assert "Jobs can run on cpu" in done.stdout


def test_a_broken_torch_is_reported_without_its_folder(install_torch, tmp_path):
    install_torch("2.14.1+cu130", cuda="13.0")
    done = badbatch("doctor", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert ".../lib.so is cut" in " ".join(done.stdout.split())
    assert "ada-env" not in done.stdout and "No job can run" in done.stdout


def test_a_job_that_does_not_end_in_time_is_killed():
    before = set(psutil.Process().children(recursive=True))
    checkup = examine(try_sandbox, timeout=0)
    assert not checkup.works and "did not end" in checkup.devices[0].problem
    assert set(psutil.Process().children(recursive=True)) <= before


def test_an_error_loses_its_names_folders_and_secrets(monkeypatch):
    for name, value in {"HOME": "/home/Ada L", "LOGNAME": "ada", "HF_TOKEN": "hf_123"}.items():
        monkeypatch.setitem(os.environ, name, value)
    text = "ada sent hf_123 from '/home/Ada L/secret-project/a.py'\nto /srv/team/b.so, /proc/sys/vm"
    assert anonymous(text) == "<user> sent <secret> from '.../a.py' to .../b.so, /proc/sys/vm"


@pytest.mark.parametrize(
    ("build", "message", "says"),
    [
        ({"cuda": "13.0"}, "The NVIDIA driver on your system is too old", "needs driver 580"),
        ({"cuda": "12.6"}, "CUDA driver version is insufficient for CUDA", "needs driver 525"),
        ({"cuda": "13.0"}, "CUDA error: no kernel image is available", "get_arch_list"),
        ({"cuda": "13.0"}, "Error 304: OS call failed or operation not supported", "under /proc"),
        ({"cuda": "13.0"}, "CUDA unknown error - this may be due to", "/dev/nvidia-uvm"),
        ({"cuda": "13.0"}, "CUDA error: uncorrectable ECC error\nCompile with", "ECC error. Check"),
        ({"hip": "6.4"}, "No HIP GPUs are available", "built for ROCm"),
    ],
)
def test_cudas_complaint_becomes_a_cause_and_a_remedy(install_torch, build, message, says):
    install_torch("2.14.1", **build)
    done = python(f"from badbatch.cuda import gpus; print(gpus.explain_failure({message!r}))")
    assert says in done.stdout


def test_the_build_of_torch_is_read_without_importing_it():
    assert gpus.torch_build() == gpus.TorchBuild(
        torch.__version__, torch.version.cuda, torch.version.hip
    )
