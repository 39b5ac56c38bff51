"""Connects to the Celery broker, and sends it the ids of queued jobs.

A message carries only a job's id. The job store decides what is queued, and a claim is atomic, so
a lost or repeated message does no harm.
"""

from pathlib import Path
from typing import Any

from celery import Celery
from kombu.transport import sqlalchemy as embedded

from badbatch.contract.errors import BadInput
from badbatch_api.protocol import QUEUES, Queue
from badbatch_api.settings import BROKER_URL

TASK = "badbatch.shrink"
EMBEDDED_POLL_SECONDS = 0.1  # each halving saves a few hundredths of a second, and doubles idle CPU


def embedded_url(data: Path) -> str:
    # Each poll takes a write lock, so the queue does not share the job store's file.
    return f"sqla+sqlite:///{data / 'broker.db'}"


def connect(url: str) -> Celery:
    """Returns the Celery app for the API or a worker. Raises if the broker does not answer."""
    app = Celery("badbatch", set_as_current=False)
    app.conf.update(
        # Unlike `broker_url`, these two are not overridden by a stray CELERY_BROKER_URL.
        broker_read_url=url,
        broker_write_url=url,
        broker_transport_options=_transport_options(url),
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue=QUEUES[0],
        task_ignore_result=True,
        task_publish_retry=False,
        # No limit, since the solo pool fetches nothing while it runs a job. With a limit of one,
        # an acknowledgement that fails in an outage would use it up, and idle the worker for good.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
    )
    try:
        # Two processes that create the embedded queue at once collide, so the API does it first.
        with app.connection_for_write() as connection:
            for queue in QUEUES:
                app.amqp.queues[queue](connection.default_channel).declare()
    except Exception as error:  # each transport, and its URL parser, raises its own kinds
        raise BadInput(
            "no_broker",
            f"The broker does not answer: {error}",
            f"Check that it is running, and the host, port and password in {BROKER_URL}.",
        ) from error
    return app


def _transport_options(url: str) -> dict[str, Any]:
    if url.startswith("sqla+"):
        # As a transport option, the interval would reach `create_engine` and crash it.
        embedded.Transport.polling_interval = EMBEDDED_POLL_SECONDS
        return {"connect_args": {"timeout": 30}}
    # Without all of these, a frozen Redis blocks a publisher for good.
    return {
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "socket_keepalive": True,
        "max_retries": 0,
    }


def announce(app: Celery, queue: Queue, job_id: str) -> None:
    """Tells the workers of a queue that a job can be claimed."""
    app.send_task(TASK, args=[job_id], queue=queue, ignore_result=True)


def depth(app: Celery, queue: Queue) -> int:
    """Returns the number of messages that wait in a queue."""
    with app.pool.acquire(block=True) as connection:
        return int(app.amqp.queues[queue](connection.default_channel).queue_declare().message_count)


def purge(app: Celery, queue: Queue) -> None:
    with app.pool.acquire(block=True) as connection:
        app.amqp.queues[queue](connection.default_channel).purge()
