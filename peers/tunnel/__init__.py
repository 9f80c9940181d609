"""The reference client, `vpnlab-tunnel`. `client.Client` is its logic, and `host.Host` all it touches."""
