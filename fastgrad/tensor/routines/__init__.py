"""The rest of NumPy's functions, by topic. Most are composed of fastgrad's own.

They have NumPy's parameters, under its names. One that is left out here is refused.
"""
