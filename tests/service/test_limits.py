"""Each limit refuses clearly, and leaves nothing behind."""

import json
import resource

import psutil
import pytest

from badbatch.contract.errors import BadInput
from badbatch_api.http.body_limit import MAX_MESSAGE_BYTES
from badbatch_api.limits import Limits
from service.harness import BUNDLE, FORM, OPENING, TOKEN, WORKER_TOKEN, Server, eventually, refusal


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    settings = {
        "BADBATCH_MAX_UPLOAD": "4MiB",
        "BADBATCH_MAX_QUEUED": "2",
        "BADBATCH_STALL_SECONDS": "2",
        "BADBATCH_SWEEP_SECONDS": "0.2",
        "BADBATCH_RETENTION_DAYS": "1e-9",
        "BADBATCH_LOG_FORMAT": "json",
    }
    with Server(tmp_path_factory.mktemp("strict"), "--workers", 0, **settings) as server:
        yield server


@pytest.mark.parametrize(
    ("verb", "path", "token", "size"),
    [
        ("POST", "/v1/jobs", TOKEN, (4 << 20) + 1),
        ("PUT", "/internal/jobs/1/files/minimal.pt", WORKER_TOKEN, 1 << 30),
        ("POST", "/internal/jobs/1/end", WORKER_TOKEN, MAX_MESSAGE_BYTES + 1),
    ],
)
def test_a_body_that_is_declared_too_large_is_not_read(strict, verb, path, token, size):
    with strict.begin(verb, path, token, size) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_stream_is_stopped_at_the_limit(strict):
    body = iter([OPENING, bytes(5 << 20)])
    answer = strict.user.post("/v1/jobs", content=body, headers={"Content-Type": FORM})
    assert refusal(answer) == (413, "too_large")
    assert strict.stored() == []


def test_a_stalled_upload_is_given_up(strict):
    with strict.begin("POST", "/v1/jobs", TOKEN, 1 << 20, OPENING) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert strict.stored() == []


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_an_upload_that_the_disk_cannot_take(strict):
    process = psutil.Process(strict.process.pid)
    usual = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, usual[1]))
    answer = strict.post(("bundle", "bundle.pt", bytes(3 << 20)))
    process.rlimit(resource.RLIMIT_FSIZE, usual)
    assert refusal(answer) == (507, "disk_full")
    assert strict.stored() == []


def test_a_full_queue_refuses_new_jobs_and_not_a_retry(strict):
    first, second = strict.post(BUNDLE, key="once").json()["id"], strict.submit(BUNDLE)
    assert refusal(strict.post(BUNDLE)) == (429, "too_many_jobs")
    assert strict.post(BUNDLE, key="once").json()["id"] == first
    for job_id in (first, second):
        strict.user.delete(f"/v1/jobs/{job_id}")
    assert strict.stored() == []


def test_retention_removes_an_ended_job_and_the_log_says_so(strict):
    job_id = strict.submit(BUNDLE)
    strict.user.post(f"/v1/jobs/{job_id}/cancel")
    strict.expect(f"{job_id} is past its retention.*\n")
    assert refusal(strict.user.get(f"/v1/jobs/{job_id}")) == (404, "no_such_job")
    assert eventually(lambda: strict.stored() == [])
    entries = [json.loads(line) for line in strict.output.splitlines() if job_id in line]
    assert [entry["job_id"] for entry in entries] == [job_id] * 3


@pytest.mark.parametrize(("text", "size"), [("1000", 1000), ("2k", 2048), ("1.5 GiB", 3 << 29)])
def test_a_size_may_have_a_unit(monkeypatch, text, size):
    defaults = Limits().model_dump()
    monkeypatch.setenv("BADBATCH_MAX_UPLOAD", text)
    assert Limits().model_dump() == defaults | {"max_upload": size}


@pytest.mark.parametrize("name", ["MAX_UPLOAD", "MAX_QUEUED", "RETENTION_DAYS"])
@pytest.mark.parametrize("text", ["lots", "0", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"BADBATCH_{name}", text)
    with pytest.raises(BadInput, match=name):
        Limits()
