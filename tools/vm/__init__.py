"""Runs a command on Debian's kernel, which has WireGuard, in a virtual machine. See docs/kernel.md."""
