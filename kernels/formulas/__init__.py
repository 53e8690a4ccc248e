"""What the kernels compute, each written once as NumPy calls on `expression.Expr`."""
