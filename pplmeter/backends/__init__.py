"""Runtimes: windows of token ids in, hidden states and per-token metrics out."""
