"""Documents to token ids, with the byte offsets of each token."""
