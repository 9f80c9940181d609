"""Break a WireGuard tunnel on purpose, and see with evidence whether the client held up."""
