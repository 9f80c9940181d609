"""The exit codes of the `vpnlab` command."""

PASSED, FAILED, BAD_INPUT, CANNOT_TELL, INTERRUPTED = 0, 1, 2, 3, 130
