"""The lab's program. It does what the runner says, and reports what came of it.

It starts once for each case, so it imports little.
"""

CRASH_PREFIX = b"crashed: "
"""Begins a last report that is plain text, so that the client is not blamed for the probe's own failure."""
