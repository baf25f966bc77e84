"""Generate, grade and submit a loss.py, using only Python 3.9's standard library."""
