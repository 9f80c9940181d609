"""The packet captures."""
