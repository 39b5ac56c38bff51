"""Which worker may have which job."""

from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from badbatch.contract.errors import BadInput
from badbatch_api import broker
from badbatch_api.http.app import create_app
from badbatch_api.limits import Limits
from badbatch_api.protocol import WorkerInfo
from badbatch_api.serve import serve
from badbatch_api.service import Service
from badbatch_api.settings import ServiceConfig
from badbatch_api.store.database import open_database
from badbatch_api.worker_registry import WorkerRegistry
from badbatch_worker.kept_files import KeptFiles
from badbatch_worker.registration import registered
from service.harness import TOKEN, WORKER_TOKEN, bearer, refusal


@pytest.mark.parametrize(
    ("asked", "alive", "queue", "served"),
    [
        ("auto", ["cpu", "cuda:0"], "cuda", True),
        ("auto", ["cpu"], "cpu", True),
        ("auto", [], "cpu", False),
        ("cpu", ["cpu", "cuda:0"], "cpu", True),
        ("cpu", ["cuda:0"], "cuda", True),
        ("cuda:1", ["cpu"], "cuda", False),
    ],
)
def test_the_choice_of_queue(tmp_path, asked, alive, queue, served):
    clock = SimpleNamespace(now=0)
    worker_registry = WorkerRegistry(open_database(tmp_path), 15, lambda: clock.now)
    worker_registry.check_in(WorkerInfo(id="dead", device="cuda:0", confined=True))
    clock.now = 16
    for number, device in enumerate(alive):
        worker_registry.check_in(WorkerInfo(id=str(number), device=device, confined=True))
    workers = worker_registry.alive()
    assert (workers.route(asked), workers.waiting_reason(asked) is None) == (
        queue,
        served,
    )


def test_without_a_sandbox_serve_stays_on_loopback(monkeypatch, tmp_path):
    monkeypatch.setattr("badbatch_api.serve._exposed", lambda _: True)
    with pytest.raises(BadInput, match="BADBATCH_ALLOW_UNSANDBOXED"):
        serve("127.0.0.1", 0, tmp_path, 1, "cpu", can_confine=lambda: False)


def test_an_exposed_service_takes_only_confined_workers(monkeypatch, tmp_path):
    queue = broker.embedded_url(tmp_path)
    config = ServiceConfig(tmp_path, TOKEN, WORKER_TOKEN, queue, None, Limits(), needs_sandbox=True)
    app = create_app(Service.open(config))
    client = TestClient(app, "http://test/internal", headers=bearer(WORKER_TOKEN))
    monkeypatch.setenv("BADBATCH_HEALTH_FILE", str(health := tmp_path / "health"))

    bare = WorkerInfo(id="bare", device="cpu", confined=False)
    assert refusal(client.post("/jobs/1/claim", json=bare.model_dump())) == (403, "no_sandbox")
    with pytest.raises(BadInput, match="no sandbox"), registered(client, bare, KeptFiles(1)):
        pass
    assert not health.exists()
    with registered(client, WorkerInfo(id="confined", device="cpu", confined=True), KeptFiles(1)):
        assert health.exists()
