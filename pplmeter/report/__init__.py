"""Render result rows as terminal tables, Markdown, CSV, JSON or HTML."""
