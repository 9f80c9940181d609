"""The device: its files, its processes and its network."""
