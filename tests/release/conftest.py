from service.conftest import bucket, postgres  # noqa: F401

collect_ignore = ["fixtures"]  # its pytest files are data, and a test runs them as a user would
