"""Layers and training steps

The step beside busy processes is the mean of 20.
"""

PARTS = ["layers", "training"]
