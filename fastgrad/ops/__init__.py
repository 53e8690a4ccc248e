"""Each operation on raw arrays: its forward pass, gradient and per-sample rule, side by side."""
