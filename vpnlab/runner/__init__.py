"""Runs the steps of a case in a world. It is anyio code, the same on the kernel and in the model."""
