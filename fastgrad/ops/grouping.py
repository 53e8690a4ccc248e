"""The arguments of `group_reduce`, which its forms for tensors and for plain arrays share."""

from typing import Any, Literal, TypeAlias, get_args

from numpy.lib.array_utils import normalize_axis_tuple

from fastgrad.backend import Shape
from fastgrad.backend.device.gate import axis_names, coded, is_pandas, require_one_order, unlabelled
from fastgrad.backend.groups.scattered import not_labels
from fastgrad.backend.layout.axes import degrees_of_freedom
from fastgrad.ops.quantiles import Levels

Operation: TypeAlias = Literal[
    "sum",
    "mean",
    "prod",
    "max",
    "min",
    "var",
    "std",
    "count",
    "median",
    "quantile",
    "first",
    "last",
    "argmax",
    "argmin",
]


def checked_levels(op: str, ddof: float, q: Any) -> Levels | None:
    """Check an operation with its options. Return its levels, if it is a quantile."""
    if op not in (known := get_args(Operation)):
        raise ValueError(f"op must be one of {', '.join(known)}, got {op!r}.")
    if degrees_of_freedom(ddof, None) and op not in ("var", "std"):
        raise TypeError(f'ddof is for "var" and "std", but op is {op!r}.')
    if (q is None) == (op == "quantile"):
        raise TypeError(f'"quantile" needs q, and only that takes it; op is {op!r} and q is {q}.')
    return Levels(0.5 if q is None else q) if op in ("median", "quantile") else None


def bare_labels(labels: Any, count: int | None) -> tuple[Any, int | None]:
    """Return labels as bare numbers, and the number of groups if it is given or declared."""
    labels, categories = coded(unlabelled(labels))
    if getattr(getattr(labels, "dtype", None), "kind", "i") not in "iuf":
        raise not_labels(labels.dtype)
    if isinstance(labels, list | tuple) and any(isinstance(label, str) for label in labels[:1]):
        raise not_labels("strings")
    return labels, categories if count is None else count


def labelled_axes(
    data: Any, labels: Any, axis: int | tuple[int, ...], shape: Shape, given: Shape
) -> tuple[int, ...]:
    """Return the axes of `shape` that labels of the `given` shape span. One axis is their first."""
    axes = normalize_axis_tuple(axis, len(shape))
    if not isinstance(axis, tuple | list) and 1 < len(given) <= len(shape) - axes[0]:
        axes = tuple(range(axes[0], axes[0] + len(given)))
    if not axes:
        raise ValueError("The labels must span at least one axis, but axis is ().")
    if given != (wanted := tuple(shape[i] for i in axes)):
        raise ValueError(f"labels must have shape {wanted}, one for each position, not {given}.")
    names, spanned = axis_names(data), axis_names(labels)
    if names and spanned and spanned != tuple(names[i] for i in axes):
        raise ValueError(f"The labels lie along {spanned}, but axis is {axes} among {names}.")
    require_one_order(data.T if is_pandas(data) and axes == (0,) else data, labels)
    return axes
