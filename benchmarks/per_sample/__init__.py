"""Per-sample gradients and private steps

A private step races Opacus, and then separately our ordinary step. Its time is a median, which
leaves out the independence test. Peak memory counts the blocks that are kept for reuse.
"""

PARTS = ["outer", "noise", "private", "minilm", "queries"]
