collect_ignore = ["fixtures"]  # its pytest files are data, and a test runs them as a user would
