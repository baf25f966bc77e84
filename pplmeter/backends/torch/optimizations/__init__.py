"""Patches that speed up a model, each validated against its own forward pass."""
