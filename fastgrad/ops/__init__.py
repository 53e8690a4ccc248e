"""Each operation on raw arrays: its forward pass, its vjp and its rule for masks."""
