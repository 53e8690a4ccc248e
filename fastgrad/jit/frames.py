"""Where the user's code stands, while the library works for it."""

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("fastgrad.", "numpy.")):
        frame = frame.f_back
    return frame


def where() -> str:
    """Return that place, as the end of a message."""
    frame = _users_frame()
    return f" (line {frame.f_lineno} of {frame.f_code.co_name})"


def is_printing() -> bool:
    """Return whether that place is within a call of `print`."""
    frame = _users_frame()
    place = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    start = place[0], place[2]
    return any(first <= start < last for first, last in _calls_of_print(frame.f_code))


@functools.lru_cache(maxsize=256)
def _calls_of_print(code: CodeType) -> list[Any]:
    """Return the line and column at which each starts and ends."""
    starts, spans = set(), []
    for instruction in dis.get_instructions(code):
        if not instruction.positions or None in instruction.positions:
            continue
        line, last_line, column, last_column = instruction.positions
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == "print":
            starts.add((line, column))
        elif instruction.opname.startswith("CALL") and (line, column) in starts:
            spans.append(((line, column), (last_line, last_column)))
    return spans
