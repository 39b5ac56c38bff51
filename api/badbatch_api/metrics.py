"""Collects the service's Prometheus metrics. No label holds a user's text."""

import math
import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from badbatch_api.protocol import QUEUES, queue_of
from badbatch_api.store.job import Job, Status
from badbatch_api.store.jobs import JobStore
from badbatch_api.store.reserve import Reserve
from badbatch_api.worker_registry import WorkerRegistry

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "badbatch", registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "badbatch", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "badbatch", registry=registry, buckets=_SECONDS)

        self.leases_lost = counter("leases_lost", "Times that a job's worker went silent.")
        self._ended = counter("jobs_ended", "Jobs that have ended.", "status")
        self._waits = histogram("job_wait_seconds", "From upload to a claim.")
        self._runs = histogram("job_run_seconds", "From the last claim to the end.")
        self._jobs = gauge("jobs", "Stored jobs.", "status")
        self._oldest = gauge("oldest_queued_seconds", "The age of the oldest queued job.")
        self._free = gauge("disk_free_bytes", "The room that is left for the data folder.")
        self._full = gauge("disk_full", "1 while uploads are refused for want of room.")
        self._workers = gauge("workers", "Live workers.", "queue", "sandboxed")

    def note(self, job: Job) -> None:
        """Counts the transition that the job has just made."""
        if job.status is Status.RUNNING and job.started_at:
            self._waits.observe(job.started_at - job.created_at)
        if job.ended_at:
            self._ended.labels(job.status.value).inc()
            if job.started_at:
                self._runs.observe(job.ended_at - job.started_at)

    def render(
        self, store: JobStore, worker_registry: WorkerRegistry, reserve: Reserve | None
    ) -> bytes:
        self._full.set(bool(reserve and reserve.is_disk_full()))
        self._free.set(reserve.free_bytes() if reserve else math.inf)
        for status, count in store.counts().items():
            self._jobs.labels(status.value).set(count)
        self._oldest.set(max((time.time() - job.created_at for job in store.queued()), default=0))
        workers = [(queue_of(x.device), x.confined) for x in worker_registry.alive().workers]
        for queue in QUEUES:
            for label, confined in (("true", True), ("false", False)):
                self._workers.labels(queue, label).set(workers.count((queue, confined)))
        return generate_latest(self._registry)
