"""Hunts: generated timelines of combined faults, their findings, and the triage of those."""
