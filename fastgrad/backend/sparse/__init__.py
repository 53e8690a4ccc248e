"""Sparse patterns, entries grouped by label, and calls of the kernels that work on them."""
