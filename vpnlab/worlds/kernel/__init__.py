"""A world on the kernel: the namespaces of one case, and the processes around them.

    caller -> fork server -> keeper -> lab (PID 1: router, relay, peers) -> agent (PID 1 of the device)

The caller never enters a namespace. It holds one end of a channel, through which the recording comes back.
When that end closes, for whatever reason, the keeper kills the lab, and the kernel kills all the rest.
"""
