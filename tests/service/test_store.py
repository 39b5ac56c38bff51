import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from badbatch.client.remote.problem import Problem
from badbatch.contract.report import Elements, Progress, Report
from badbatch_api.protocol import Submission
from badbatch_api.store.database import open_database
from badbatch_api.store.files import Draft, FileStore
from badbatch_api.store.job import Status
from badbatch_api.store.jobs import MAX_ATTEMPTS, MAX_BEST_BYTES, JobStore, QueueFull
from badbatch_api.store.tables import jobs, metadata

LEASE_SECONDS = 30
SUBMISSION = Submission(name="bundle.pt", bundle="bundle.pt")
PROBLEM = Problem(code="bad_bundle", message="It is cut off.", remedy="Save it again.")
REPORT = Report(
    outcome="shrunk",
    device="cpu",
    cause="targets[3] is 20",
    elements=Elements(before=8, after=1),
    trials=4,
    checks=2,
    restarts=0,
    seconds=0.1,
)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def place(request, tmp_path_factory):
    url = None
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database().replace(":", "+psycopg:", 1)
    return tmp_path_factory.mktemp("store"), url


@pytest.fixture
def database(place):
    engine = open_database(*place)
    yield engine
    with engine.begin() as connection:
        connection.execute(jobs.delete())
    engine.dispose()


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


@pytest.fixture
def store(database, clock):
    return JobStore(database, LEASE_SECONDS, lambda: clock.now)


@pytest.fixture
def add(store, database):
    no_files = Draft(FileStore(database, None), "ada")
    return lambda key=None, most=100: store.add("ada", key, most, SUBMISSION, no_files)[0]


@pytest.fixture
def queued(add):
    return add()


@pytest.fixture
def running(store, queued):
    return store.claim(queued.id)


def test_the_migrations_build_the_schema(database):
    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_job_survives_reopening(place, queued):
    assert JobStore(open_database(*place), LEASE_SECONDS).get(queued.id, "ada") == queued


def test_one_of_many_claims_wins(store, queued):
    with ThreadPoolExecutor(8) as pool:
        (won,) = filter(None, pool.map(store.claim, [queued.id] * 32))
    assert (won.status, won.attempts) == (Status.RUNNING, 1)


def test_racing_uploads_keep_to_the_limit_and_to_their_keys(store, add):
    def try_to_add(number):
        with contextlib.suppress(QueueFull):
            return number % 8, add(str(number % 8), most=5).id

    with ThreadPoolExecutor(8) as pool:
        added = {*filter(None, pool.map(try_to_add, range(32)))}
    assert len(added) == len(dict(added)) == len(store.queued()) == 5


def test_a_report_makes_a_job_done_for_good(store, running):
    done = store.end(running.id, running.lease, REPORT, ["report.json"])
    assert (done.status, done.report, done.files) == (Status.DONE, REPORT, ("report.json",))
    assert store.end(running.id, running.lease, PROBLEM) is None
    assert store.claim(running.id) is None
    assert store.cancel(running.id, "ada") is None
    assert store.get(running.id, "ada") == done


def test_a_problem_makes_a_job_fail(store, running):
    failed = store.end(running.id, running.lease, PROBLEM)
    assert (failed.status, failed.error, failed.report) == (Status.FAILED, PROBLEM, None)


def test_a_heartbeat_keeps_the_lease(store, clock, running):
    progress = Progress(phase="shrinking", trials=3, elements=40)
    clock.now += LEASE_SECONDS - 1
    assert store.renew(running.id, running.lease, progress).progress == progress
    clock.now += LEASE_SECONDS - 1
    assert store.expire() == []


def test_a_silent_worker_loses_its_job_and_its_say(store, clock, running):
    clock.now += LEASE_SECONDS + 1
    assert [job.status for job in store.expire()] == [Status.QUEUED]
    second = store.claim(running.id)
    assert store.renew(running.id, running.lease, None) is None
    assert store.release(running.id, running.lease) is None
    assert store.end(running.id, running.lease, PROBLEM) is None
    assert store.end(second.id, second.lease, REPORT).attempts == 2


def test_a_job_that_keeps_losing_its_worker_fails(store, clock, queued):
    for _ in range(MAX_ATTEMPTS):
        assert store.claim(queued.id)
        clock.now += LEASE_SECONDS + 1
        (job,) = store.expire()
    assert (job.status, job.error.code) == (Status.FAILED, "worker_lost")


def test_handing_a_job_back_costs_no_attempt(store, queued, running):
    job = store.release(running.id, running.lease)
    assert (job.status, job.attempts, job.lease) == (Status.QUEUED, 0, None)
    assert store.queued() == [job]


def test_cancel_ends_a_queued_job_at_once(store, clock, queued):
    job = store.cancel(queued.id, "ada")
    assert (job.status, job.ended_at) == (Status.CANCELLED, clock.now)
    assert store.claim(queued.id) is None


def test_cancel_lets_a_running_job_hand_in_its_best(store, running):
    assert store.cancel(running.id, "ada").status is Status.RUNNING
    assert store.renew(running.id, running.lease, None).cancel_requested
    job = store.end(running.id, running.lease, REPORT)
    assert (job.status, job.report) == (Status.CANCELLED, REPORT)


def test_a_cancelled_job_is_not_queued_again(store, clock, running):
    store.cancel(running.id, "ada")
    clock.now += LEASE_SECONDS + 1
    assert [(job.status, job.ended_at) for job in store.expire()] == [(Status.CANCELLED, clock.now)]


def test_the_last_candidate_that_fits_outlives_a_requeue(store, running):
    best, huge = {"batch": [[3, 5]]}, {"x" * MAX_BEST_BYTES: [[0, 1]]}
    for candidate in ({"batch": [[0, 8]]}, best, None, huge):
        store.renew(running.id, running.lease, Progress(phase="shrinking", best=candidate))
    store.release(running.id, running.lease)
    assert store.best(running.id) == best


def test_retention_takes_only_jobs_that_ended_long_ago(store, clock, add, queued):
    ended = store.cancel(add().id, "ada")
    clock.now += 100
    assert store.delete_ended(101) == []
    assert store.delete_ended(99) == [ended]
    assert store.queued() == [queued]


def test_a_job_is_hidden_from_other_owners(store, queued):
    for action in (store.get, store.cancel, store.delete):
        assert action(queued.id, "bob") is None
    assert store.page("bob", 10) == []
    assert store.page("ada", 10) == [queued]
