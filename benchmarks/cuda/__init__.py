"""The benchmarks for a GPU, which are timed with device events."""
