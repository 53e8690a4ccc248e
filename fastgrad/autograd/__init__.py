"""The graph, the backward pass, and the tracking of views and in-place writes."""
