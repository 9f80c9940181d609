"""The probes. Each goes to the one address that it is given, a bounded number of times."""
