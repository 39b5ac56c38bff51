"""Finds something that runs containers: Docker, or else a podman that lives in one folder."""

import contextlib
import os
import shutil
import subprocess
import threading
from dataclasses import dataclass

import psutil
import pytest

from service.harness import environment, eventually

# crun refuses hybrid cgroups, podman's default limits may be above the host's, and the default
# cgroup manager and event log need systemd.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/state"
image_copy_tmp_dir = "{folder}"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
STORAGE_CONF = """\
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run"
"""
# Compose would take these from the shell before `.env`, and make has other uses for two of them.
OVERRIDING = ("PYTHON", "TORCH", "GPU_TORCH", "COMPOSE_")


@dataclass(frozen=True)
class Engine:
    program: str  # docker or podman, which take the same commands
    env: dict[str, str]  # leads that program, and Compose, to this engine

    def attempt(self, *command, **options):
        """Runs a command to its end, with all that it prints in `stdout`."""
        return subprocess.run(
            command,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def __call__(self, *words):
        return self.run(self.program, *words)

    def can(self, *words):
        return self.attempt(self.program, *words).returncode == 0


@contextlib.contextmanager
def running_engine(folder, try_docker):
    env = {name: value for name, value in environment().items() if not name.startswith(OVERRIDING)}
    if try_docker and shutil.which("docker") and (docker := Engine("docker", env)).can("info"):
        yield docker
    elif shutil.which("podman") and os.geteuid() == 0:
        with _podman(folder, env) as podman:
            yield podman
    else:
        pytest.exit("No container engine works here. Start Docker, or install podman and be root.")


@contextlib.contextmanager
def _podman(folder, env):
    """Serves Docker's API, so that Compose itself builds and starts the services."""
    (folder / "containers.conf").write_text(CONTAINERS_CONF.format(folder=folder))
    (folder / "storage.conf").write_text(STORAGE_CONF.format(folder=folder))
    socket = folder / "podman.sock"
    settings = {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "DOCKER_HOST": f"unix://{socket}",
        "DOCKER_BUILDKIT": "0",
        "BUILDAH_ISOLATION": "chroot",
        "COMPOSE_PARALLEL_LIMIT": "1",  # or the two workers would each build the layer of torch
        "TMPDIR": str(folder),
    }
    podman = Engine("podman", env | settings)
    command = ["podman", "--log-level=fatal", "system", "service", "--time=0", f"unix://{socket}"]
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, podman, folder)
        stack.callback(stack.enter_context(subprocess.Popen(command, env=podman.env)).terminate)
        eventually(socket.exists)
        stack.enter_context(_checking_health(podman))
        yield podman


@contextlib.contextmanager
def _checking_health(podman):
    """Runs each new container's health check, which podman leaves to systemd's timers."""
    stopped = threading.Event()

    def check():
        while not stopped.wait(2):
            listed = podman.attempt("podman", "ps", "--format", "{{.ID}} {{.Status}}").stdout
            for line in listed.splitlines():
                if not line.endswith("(healthy)"):
                    podman.can("healthcheck", "run", line.split()[0])

    (thread := threading.Thread(target=check)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _remove(podman, folder):
    podman.can("rm", "--all", "--force", "--time", "0")
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True)]
    for mount in sorted(mounts, reverse=True):
        if mount.startswith(f"{folder}/"):
            subprocess.run(["umount", "--lazy", mount], check=True)
    shutil.rmtree(folder)
