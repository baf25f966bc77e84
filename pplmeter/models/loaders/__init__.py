"""One loader for each entry of CHECKPOINT_FORMATS."""
