"""Directories of the checkout that tests read."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]
CHECKPOINT_FIXTURES = PROJECT_ROOT / "tests/evaluator/models/checkpoints"
STORAGE_FIXTURES = PROJECT_ROOT / "tests/evaluator/storage"
