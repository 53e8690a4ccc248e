"""Sparse layouts

The matrix is 200,000 x 50,000, with 10 million entries. The one that is indexed has 2 million, and
has been sorted by columns already.
"""

PARTS = ["arithmetic", "indexing"]
