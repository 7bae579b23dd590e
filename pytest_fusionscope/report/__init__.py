"""Render results as Markdown, JSON, HTML and terminal text."""
