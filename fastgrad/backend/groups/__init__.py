"""Groups of entries that reduce to one value each: one interface for dense and sparse data."""
