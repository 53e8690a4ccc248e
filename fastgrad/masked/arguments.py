"""The arguments that all of these functions share: `data`, `where`, `skipna` and `fill`."""

from typing import Any

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device.arrays import plain_input, to_library
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.gate import lined_up
from fastgrad.backend.layout.axes import broadcasts

_NUMBERS = int, float, np.integer, np.floating, np.bool_


def values_and_mask(data: Any, where: Any, skipna: bool = False) -> tuple[Array, Array | Hidden]:
    """Return the bare values, and a mask of their shape or else that NaN hides."""
    data, where = lined_up(data, where)
    values, own_mask = plain(data)
    if where is None:
        return values, Hidden.NAN if own_mask is None else own_mask & (values == values)
    mask, present = plain(where)
    require_fitting_mask(mask, values.shape)
    xp = library_of(values)
    mask = to_library(mask, xp)
    numbers = values == values if skipna and values.dtype.kind == "f" else None
    for other in (present, own_mask, numbers):
        mask = mask if other is None else mask & xp.asarray(other)
    return values, mask if mask.shape == values.shape else np.broadcast_to(mask, values.shape)


def require_fitting_mask(mask: Any, shape: Shape) -> None:
    """Raise unless `mask` can be the `where` of data of that shape."""
    if mask.dtype != bool:
        raise TypeError(f"where must be boolean, True where valid, but is {mask.dtype}.")
    if not broadcasts(mask.shape, shape):
        raise ValueError(f"where has shape {mask.shape}, which does not stretch to {shape}.")


def plain(data: Any) -> tuple[Array, Array | None]:
    """Return the values and any mask of its own that an argument has."""
    return plain_input(data, "A function of fastgrad.masked")


def check_fill(fill: Any, dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` holds `fill`. Any misfit but NaN, which may go unused, raises."""
    if not isinstance(fill, _NUMBERS):
        raise TypeError(f"fill must be a number, not {type(fill).__name__}.")
    if dtype.kind == "f" or fill != fill:
        return dtype.kind == "f"
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= fill <= high and fill == int(fill)):
        raise ValueError(f"The result is {dtype}, which cannot hold fill={fill}; pass an integer.")
    return True


def needs_fill() -> None:
    """Raise the error of an integer result that has a gap."""
    raise ValueError(
        "Some results have no valid entry, and an integer or boolean cannot be NaN; pass fill=."
    )


def unwrapped(result: Array) -> Array:
    """Turn a 0-d host array into a scalar, as NumPy's reductions do."""
    return result if result.ndim or on_device(result) else result[()]
