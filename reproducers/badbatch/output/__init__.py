"""What the user gets: the pytest file, Markdown, the terminal, and the folder of results."""
