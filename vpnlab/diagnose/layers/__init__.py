"""One function for each layer, from the `Observations` to a `Layer`. Nothing here does I/O."""
