"""Where jobs are kept: their state in a database, their files in a folder."""
