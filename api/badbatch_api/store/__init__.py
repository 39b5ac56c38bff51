"""Stores jobs and tokens: their state in a database, and the jobs' files in a folder or bucket."""
