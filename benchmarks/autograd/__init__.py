"""The graph and derivatives

`value_and_grad` and the Jacobians are float64.
"""

PARTS = ["graph", "value_and_grad", "jacobian"]
