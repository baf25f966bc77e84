# pplmeter/core/__init__.py is tangled from docs/ (checksum 881fb96ac38d)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 09-training.md: core-header
"""The algorithms that the book teaches. Imports no other pplmeter package."""
