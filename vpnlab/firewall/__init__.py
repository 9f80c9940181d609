"""From the rules that a kernel has loaded to the packets that they may let out. Nothing here does I/O.

`loaded` reads the tools' output into the one form of `rules`. `walk` takes all packets through those rules at once,
as the `sets` of a decision diagram. `blame` splits what comes out by the rule that let it, `examples` chooses one
packet for each, and `analysis` puts that together. docs/firewall.md has the method.
"""
