"""What `.env` and requirements-models.txt can do to a build, and what they cannot."""

import http.server
import json
import threading

import pytest

from containers.checkout import Checkout

pytestmark = pytest.mark.containers


@pytest.fixture
def empty_index():
    """A package index that has nothing. It notes each path, and the Python that asked for it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            pip = json.loads(self.headers["User-Agent"].partition(" ")[2])
            index.asked.add((self.path, pip["python"].rpartition(".")[0]))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as index:
        index.asked, index.url = set(), f"http://127.0.0.1:{index.server_port}"
        threading.Thread(target=index.serve_forever).start()
        yield index
        index.shutdown()


@pytest.fixture
def checkout_with(stack, tmp_path):
    """Makes a second clone, with the settings of the running one and some more."""
    return lambda **settings: Checkout(tmp_path, stack.engine, **stack.settings | settings)


@pytest.mark.parametrize(
    ("service", "gpu_index", "path"),
    [("worker", True, "/any"), ("gpu-worker", False, "/any"), ("gpu-worker", True, "/gpu")],
)
def test_env_chooses_python_torch_and_its_index(
    service, gpu_index, path, checkout_with, base_images, empty_index
):
    base_images.get("python:3.12-slim-bookworm")
    settings = {
        "PYTHON": 3.12,
        "TORCH": "torch==2.11.0",
        "TORCH_INDEX_URL": f"{empty_index.url}/any",
    }
    if gpu_index:
        settings["GPU_TORCH_INDEX_URL"] = f"{empty_index.url}/gpu"
    built = checkout_with(**settings).attempt("build", service)
    assert built.returncode and "No matching distribution found for torch==2.11.0" in built.stdout
    assert (f"{path}/torch/", "3.12") in empty_index.asked


@pytest.mark.parametrize("service", ["worker", "gpu-worker"])
def test_a_package_of_the_team_cannot_replace_torch(service, checkout_with):
    checkout = checkout_with()
    (checkout.folder / "requirements-models.txt").write_text("torchvision==0.28.0\n")  # torch 2.13
    built = checkout.attempt("build", service)
    assert built.returncode and f"beside {checkout.settings['TORCH']}." in built.stdout
    assert "torchvision 0.28.0 depends on torch" in built.stdout
