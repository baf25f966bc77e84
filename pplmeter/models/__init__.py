"""Open a model spec or a loaded model as a Checkpoint, whose weights load lazily."""
