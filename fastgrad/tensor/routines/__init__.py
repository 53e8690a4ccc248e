"""The rest of NumPy's functions, by topic. Most are composed of fastgrad's own.

Their parameters have NumPy's names. A parameter of NumPy's that is missing here is not supported.
"""
