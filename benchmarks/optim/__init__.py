"""Optimizers

Like PyTorch, `fastgrad.torch` does not look for gradients that are not finite. `fg.optim` does,
unless `check_finite=False`.
"""

PARTS = ["wngrad", "steps"]
