"""No accepted job is lost. The test plays the workers, and reads Redis as they would."""

import base64
import json
import signal
import time
from contextlib import closing

import pytest
from redis import Redis as RedisClient

from badbatch.contract.report import Progress
from badbatch_api.protocol import WorkerInfo
from badbatch_api.store.database import open_database
from badbatch_api.store.files import FileStore
from badbatch_worker.api_client import Claim, JobUnavailable, check_in, connect
from service.harness import BUNDLE, OPENING, TOKEN, WORKER, WORKER_TOKEN, Redis, Server, eventually

BRISK = {"BADBATCH_LEASE_SECONDS": "1.5", "BADBATCH_SWEEP_SECONDS": "0.2"}
CPU = WorkerInfo(id="cpu", device="cpu", confined=True)
GPU = WorkerInfo(id="gpu", device="cuda:0", confined=True)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis):
    folder = tmp_path_factory.mktemp("recovery")
    with Server(folder, "--workers", 0, BADBATCH_BROKER_URL=redis.url, **BRISK) as server:
        yield server


@pytest.fixture
def client(server):
    with closing(connect(server.url, WORKER_TOKEN)) as client:
        yield client


def announced(redis, queue):
    with RedisClient.from_url(redis.url) as client:
        bodies = [json.loads(message)["body"] for message in client.lrange(queue, 0, -1)]
    return [json.loads(base64.b64decode(body))[0][0] for body in bodies]


def test_a_job_resumes_twice_and_fails_the_third_time(server, client):
    job_id, best = server.submit(BUNDLE), {"batch": [(3, 5)]}
    first = Claim.take(client, job_id, WORKER)
    first.heartbeat(Progress(phase="shrinking", best=best))
    for _ in range(2):
        eventually(lambda: server.job(job_id)["status"] == "queued")
        assert Claim.take(client, job_id, WORKER).resume == best
        with pytest.raises(JobUnavailable):
            first.heartbeat(None)
    assert server.result(job_id)["error"]["code"] == "worker_lost"
    assert "badbatch_leases_lost_total 3" in server.client().get("/metrics").text


def test_jobs_are_announced_again_after_redis_forgets_them(server, redis):
    job_id = server.submit(BUNDLE)
    eventually(lambda: job_id in announced(redis, "cpu"))
    RedisClient.from_url(redis.url).flushall()
    later = server.submit(BUNDLE)  # so the queue does not look empty
    assert eventually(lambda: {job_id, later} <= set(announced(redis, "cpu")))
    redis.kill()
    unannounced = server.submit(BUNDLE)
    redis.start()
    assert eventually(lambda: {job_id, later, unannounced} <= set(announced(redis, "cpu")))


def test_jobs_are_accepted_while_redis_is_frozen(server, redis):
    redis.process.send_signal(signal.SIGSTOP)
    submitted = {server.submit(BUNDLE) for _ in range(5)}
    redis.process.send_signal(signal.SIGCONT)
    assert eventually(lambda: submitted <= set(announced(redis, "cpu")))


def test_auto_prefers_a_gpu_and_outlives_it(server, client, redis):
    def waits_in(queue, *alive):
        for worker in alive:
            check_in(client, worker)
        return job_id in announced(redis, queue)

    job_id = server.submit(BUNDLE)
    eventually(lambda: waits_in("cuda", CPU, GPU))
    RedisClient.from_url(redis.url).delete("cpu")
    assert eventually(lambda: waits_in("cpu", CPU))
    assert "No GPU worker" in server.job(server.submit(BUNDLE, device="cuda"))["waiting"]


def test_a_killed_api_keeps_whole_jobs_and_no_half_one(tmp_path):
    with Server(tmp_path, "--workers", 0) as server:
        job_id = server.submit(BUNDLE)
        before = server.stored()
        with server.begin("POST", "/v1/jobs", TOKEN, 1 << 30, OPENING + bytes(10 << 20)):
            eventually(lambda: server.stored() != before)
            server.process.kill()
            server.process.wait()
    with Server(tmp_path, "--workers", 0, **BRISK) as server:
        assert [job["id"] for job in server.user.get("/v1/jobs").json()["jobs"]] == [job_id]
        in_an_hour = FileStore(open_database(server.data), None, lambda: time.time() + 3601)
        in_an_hour.expire()
        assert eventually(lambda: server.stored() == before)
        assert server.received(job_id)[1] == {"bundle.pt": BUNDLE[2]}
