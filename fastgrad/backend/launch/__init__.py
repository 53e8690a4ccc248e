"""Calls of the dense kernels on arrays of any axes, strides and dtype."""
