"""Runs many jobs side by side, and judges each."""
