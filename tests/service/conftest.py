import pytest

from service.harness import Redis, Server


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A server with no worker, so that the test decides what becomes of a job."""
    with Server(tmp_path_factory.mktemp("api"), "--workers", 0) as server:
        yield server


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    yield server
    server.kill()
