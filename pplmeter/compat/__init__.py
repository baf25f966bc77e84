"""The private names of other libraries: one module for each, used nowhere else."""
