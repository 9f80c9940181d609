"""Scripts for the project itself: the generated pages and the benchmarks. They are not installed."""
