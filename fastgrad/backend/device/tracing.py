"""All that the rest of the library knows of `fg.jit`.

While it records a function, arrays are *tracers*, which note each NumPy call on a *tape*. Code that
works on CuPy's arrays mostly works on those as it is. A function that would look at their values,
or hand them to what NumPy does not dispatch, asks the tape to note it as one call instead:

    if tape := recording():
        return tape.call(this_function, *arguments)
"""

import contextvars
from typing import Any

TAPE: contextvars.ContextVar[Any] = contextvars.ContextVar("tape", default=None)
recording = TAPE.get
"""Returns the tape of this thread, or None. It is None too during a call that the tape makes."""


class Tracer:
    """Stands in for an array or a number. To `isinstance` it is that too, but not to `type`."""

    __slots__ = ()


class Unrecordable(BaseException):
    """Ends a recording, so that the function runs as it is. Its `except` must not catch this."""
