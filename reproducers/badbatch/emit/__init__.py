"""Renders a report: as a pytest file, as Markdown, and for the terminal."""
