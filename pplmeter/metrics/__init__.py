"""Per-token metrics to statistics, comparisons and gate outcomes."""
