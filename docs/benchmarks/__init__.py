"""The benchmarks of `make bench`. Each one writes a file in docs/records/."""
