"""Faults on the path: what becomes of each datagram between client and peer."""
