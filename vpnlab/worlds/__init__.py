"""The two worlds that a case can run in: namespaces on the kernel, and a model in memory."""
