"""What the GPU benchmark times."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    """Both functions take the operands and return a tuple; `plain` first takes their library.

    The operands are what `prepare` makes, untimed, of a library and its copies of the arrays.
    """

    name: str
    arrays: tuple[np.ndarray, ...]
    traffic: int  # The fewest bytes that must be read and written.
    ours: Callable[..., tuple[Any, ...]]
    plain: Callable[..., tuple[Any, ...]]
    prepare: Callable[..., tuple[Any, ...]] = lambda library, *arrays: arrays
