import pytest

from service.bucket import Bucket
from service.harness import Redis, Server
from service.postgres import running_postgres


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """A server with no worker, so that the test decides what becomes of a job."""
    with Server(tmp_path_factory.mktemp("api"), "--workers", 0) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    server = Bucket(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    yield server
    server.kill()
