"""The recording: its events, and how they are written and read."""
