"""Windows, groups and correlations

A fifth of the data is NaN. Windows run over 2,000 x 2,000 float64, and the Dask array is
20,000 x 1,000 float64 in memory, in ten chunks. pandas and polars get their tables ready made.
"""

PARTS = ["series", "groups", "chunked"]
