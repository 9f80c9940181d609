"""What can go wrong: fault types, the case format and the built-in cases. Nothing here opens a socket."""
