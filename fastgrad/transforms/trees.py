"""Nested tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything inside, and keep the nesting."""
    if isinstance(tree, dict):
        return {key: tree_map(function, item) for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return function(tree)
    items = [tree_map(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def tree_leaves(tree: Any) -> Iterator[Any]:
    """Yield everything inside, in the order of `tree_map`."""
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tree_leaves(item)
    else:
        yield tree
