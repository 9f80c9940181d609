"""Renders verdicts, and never revises them."""
