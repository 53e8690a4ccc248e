"""Nested tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

_BRANCHES = dict, list, tuple


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything inside, and keep the nesting."""
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        return {key: tree_map(function, item) for key, item in tree.items()}
    items = [tree_map(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def tree_leaves(tree: Any) -> list[Any]:
    """Return everything inside, in the order of `tree_map`."""
    if not isinstance(tree, _BRANCHES):
        return [tree]
    leaves = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        leaves += tree_leaves(item) if isinstance(item, _BRANCHES) else [item]
    return leaves


def tree_like(tree: Any, leaves: Iterable[Any]) -> Any:
    """Return `leaves`, nested as `tree` is. This undoes `tree_leaves`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)
