"""Derivatives of functions, rather than of tensors, to any order."""
