"""Run a backend over the windows of a corpus, in one or several processes."""
