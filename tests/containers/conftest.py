import tempfile
from pathlib import Path

import pytest
import yaml

from containers.base_images import BaseImages
from containers.checkout import ROOT, Checkout
from containers.engine import running_engine
from service.harness import free_port

SIMULATED_TORCH = "torch==2.14.1"  # the simulator's, which the Makefile names too


def pytest_addoption(parser):
    parser.addoption("--podman", action="store_true", help="use podman, and do not look for Docker")
    parser.addoption("--no-pull", action="store_true", help="ask no registry for a base image")


@pytest.fixture(scope="session")
def announce(pytestconfig):
    """Says something in the summary of the run, whether or not it passes."""

    class Summary(list):
        def pytest_terminal_summary(self, terminalreporter):
            for line in self:
                terminalreporter.line(line, yellow=True)

    pytestconfig.pluginmanager.register(summary := Summary())
    return summary.append


@pytest.fixture(scope="session")
def engine(announce, pytestconfig):
    try_docker = not pytestconfig.getoption("podman")
    # Not in pytest's own folder, which is too deep for a socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        running_engine(Path(folder), try_docker) as engine,
    ):
        announce(f"The containers ran on {engine.program}")
        yield engine


@pytest.fixture(scope="session")
def base_images(engine, announce, pytestconfig):
    images = BaseImages(engine, announce, may_pull=not pytestconfig.getoption("no_pull"))
    yield images
    images.remove_stand_ins()


@pytest.fixture(scope="session")
def stack(engine, base_images, tmp_path_factory):
    """The services, started by `make up` in a clone that has no secrets yet."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for image in [each["image"] for each in services.values() if "image" in each]:
        base_images.get(image)
    base_images.get("python:3.11-slim-bookworm")
    folder = tmp_path_factory.mktemp("clone")
    checkout = Checkout(folder, engine, TORCH=SIMULATED_TORCH, BADBATCH_PORT=free_port())
    (folder / "requirements-models.txt").write_text("einops\n")
    try:
        checkout.make_up()
        yield checkout
    finally:
        print(checkout.attempt("logs").stdout)  # pytest shows it if the last test failed
        checkout.remove()
