"""The process that takes one request from bundle to report. `supervisor.Engine` starts it."""
