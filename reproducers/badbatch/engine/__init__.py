"""The process that takes one request from bundle to report. `pipeline` lists its stages."""
