"""Whether operations are being recorded, and the other modes that each thread has."""

import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Mode(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.differentiating = False  # Inside a function that `grad` was given.
        self.private = False  # Inside the loss function of a private step.
        self.lent: list[tuple[Any, Any]] = []  # Each `data` read in that loss: (array, its copy).
        self.drops_out = True  # Dropout is off while a privacy check compares two losses.
        self.intersecting = 0  # How many `intersecting_masks` are open.
        self.outer: list[bool] = []  # What `recording` was before each open `no_grad`.


mode = _Mode()


class switched:
    """Change some of this thread's modes for a while."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        modes = vars(mode)
        self._before = {name: modes[name] for name in self._settings}
        modes.update(self._settings)

    def __exit__(self, *_: object) -> None:
        vars(mode).update(self._before)


def require_outside_private_step() -> None:
    """Raise inside a private step's loss function. Call it before changing a model's state."""
    if mode.private:
        raise RuntimeError(
            "A private step's loss_fn would change a buffer or a parameter, which would then hold "
            "private data with no noise. Keep no running statistics: pass "
            "track_running_stats=False, or put that layer in eval()."
        )


def require_outside_grad(function: str) -> None:
    """Raise if the untracked gradients that `function` gives would hide a derivative."""
    if mode.differentiating and mode.recording:
        raise TypeError(
            f"Inside a function that grad is differentiating, what {function} gives would count as "
            "a constant. Nest another fg.grad, or say that this is meant with no_grad."
        )


class _Scope(AbstractContextManager[None]):
    """A context manager that is also a decorator."""

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_lazy(function) for is_lazy in lazy):
            name = type(self).__name__
            raise TypeError(
                f"{name} cannot decorate a generator or a coroutine, whose body runs after the "
                f"call has returned; use `with {name}():` inside it."
            )

        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return scoped


class no_grad(_Scope):
    """Stop recording in this thread, as a context manager or a decorator.

    Results are untracked, and tracked leaves may be written to.
    """

    def __enter__(self) -> None:
        mode.outer.append(mode.recording)
        mode.recording = False

    def __exit__(self, *_: object) -> None:
        mode.recording = mode.outer.pop()


class intersecting_masks(_Scope):
    """Let operands of one shape differ in their masks, as a context manager or a decorator.

    In this thread, an elementwise result is then valid where all of its operands are.
    """

    def __enter__(self) -> None:
        mode.intersecting += 1

    def __exit__(self, *_: object) -> None:
        mode.intersecting -= 1


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the search for cycles, which would double the time to record a long program."""
    if was_enabled := gc.isenabled():  # Else another thread may be about to enable it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
