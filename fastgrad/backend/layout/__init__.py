"""How arrays lie in memory: strides, axes and masks, and their form as the kernels' slices."""
