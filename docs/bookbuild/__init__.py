"""The build of the book: its MkDocs hooks, and the figure and table helpers."""
