"""Rolling windows, exponential weights and filled gaps: operations along one axis.

Each gradient is made of NumPy calls and of other operations here, so it runs on tensors too.
"""
