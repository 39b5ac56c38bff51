"""The API's limits on uploads and queues, and its timeouts. See docs/how-to/service.md."""

from badbatch_api.environment import Count, Duration, EnvironmentSettings, Size


class Limits(EnvironmentSettings):
    max_upload: Size = 32 << 30
    max_queued: Count = 100  # for each owner
    stall_seconds: Duration = 60.0
    # Longer than a restart of the API, yet a lost worker's job is queued again within a minute.
    lease_seconds: Duration = 30.0
    sweep_seconds: Duration = 5.0
    retention_days: Duration | None = None
