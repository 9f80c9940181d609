"""The lab's program. It does what the runner says, and reports what came of it.

It starts once for each case, so it imports little.
"""
