"""The kernel's side of a tunnel: namespaces, TUN devices and sockets."""
