"""Renders a report: as a pytest file, as Markdown, and for a terminal or a notebook."""
