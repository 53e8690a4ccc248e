"""Whole programs

Plain NumPy under `fg.jit`, as value and gradient or as a training step, beside each peer's own best
form. The regression, the filter, the fit and the stencil are float64. The time to the first replay
is that of two calls in a new process, and its memory is the growth of that process's peak.
"""

PARTS = ["programs", "applications"]
