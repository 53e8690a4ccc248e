"""The sparse layouts. A sparse tensor is a shared pattern, and a flat list of values."""
