"""Starts a job for a user, on this machine or on a service, and checks that a host can run one."""
