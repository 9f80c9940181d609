"""Runs the real clients, and writes test/results/clients.md."""
