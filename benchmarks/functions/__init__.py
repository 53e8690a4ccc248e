"""Elementary functions and linear algebra

Linear algebra is float64, and gives the value and gradient of a loss.
"""

PARTS = ["elementary", "special", "linalg"]
