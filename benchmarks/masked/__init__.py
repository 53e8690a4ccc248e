"""Masked reductions

Masks are random and half valid. The ratio is for a byte mask, which is 25% more to read than NaN.
"""

PARTS = ["reduce", "gradient", "shapes", "small"]
