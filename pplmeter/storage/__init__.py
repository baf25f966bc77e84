"""The output directory: manifest, results, caches and migrations."""
