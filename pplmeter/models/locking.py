"""The lock under which threads take turns with transformers models."""

from threading import RLock

# A run patches its model's modules, and loading or running any model switches global
# settings of torch. Models may also share modules, as an adapter does with its base.
# One reentrant lock for all models covers these, and has no order that could deadlock.
MODEL_LOCK = RLock()
