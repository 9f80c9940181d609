"""Reads a client's own settings, in which its routing rules may be written."""
