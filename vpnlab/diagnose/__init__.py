"""Why does WireGuard not work on this machine? This package runs on users' real machines, and knows no world.

`gather` fills in the `Observations`, with what `read/` finds on the machine and what `send/` gets back from the
network. `decide` makes a `Diagnosis` of them, and does no I/O.
"""
