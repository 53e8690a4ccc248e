"""The graph, the backward walk, storage versions and view families. It knows no operation."""
