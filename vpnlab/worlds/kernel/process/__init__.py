"""The processes that make, keep and drive a world."""
