"""A world in memory, on a virtual clock. It stands in for the kernel, and for nothing else."""
