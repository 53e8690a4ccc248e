"""The device, its one stream, and the record of what is asked of it."""

import contextlib
import functools
import time
from collections.abc import Iterator

import numpy as np

MULTIPROCESSORS = 2  # few, so that grids sized by it stay quick to emulate

_recorders: dict[int, tuple[str, list[str]]] = {}
_downloads_in_flight: list[tuple[np.ndarray, np.ndarray]] = []


class CUDARuntimeError(RuntimeError):
    pass


@contextlib.contextmanager
def recorded(kind: str) -> Iterator[list[str]]:
    """Yield a list that gains the name of each "wait", "launch" or "transfer".

    One of CuPy's functions counts as one launch, though some make several.
    """
    names: list[str] = []
    _recorders[id(names)] = kind, names
    try:
        yield names
    finally:
        del _recorders[id(names)]


host_waits = functools.partial(recorded, "wait")


def note(kind: str, name: str) -> None:
    for wanted, names in _recorders.values():
        if wanted == kind:
            names.append(name)


def wait(reason: str) -> None:
    note("wait", reason)
    _finish_downloads()


def download_later(target: np.ndarray, values: np.ndarray) -> None:
    """Hold the values back until the host has some proof that the copy is done."""
    _downloads_in_flight.append((target, values.copy()))


def _finish_downloads(among: list | None = None) -> None:
    while _downloads_in_flight:
        if among is not None and not any(_downloads_in_flight[0] is one for one in among):
            return
        target, values = _downloads_in_flight.pop(0)
        target[...] = values


def _check_device(device: int) -> None:
    if device != 0:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")


def getDeviceCount() -> int:
    return 1


def getDeviceProperties(device: int) -> dict:
    _check_device(device)
    return {"name": b"CPU emulator", "major": 8, "minor": 0, "multiProcessorCount": MULTIPROCESSORS}


class Device:
    id = 0
    compute_capability = "80"

    def __init__(self, device=None) -> None:
        _check_device(device or 0)

    @property
    def attributes(self) -> dict[str, int]:
        return {"MultiProcessorCount": MULTIPROCESSORS, "MaxThreadsPerBlock": 1024, "WarpSize": 32}

    def synchronize(self) -> None:
        wait("Device.synchronize")

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *args) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device)


class Event:
    def __init__(self, block=False, disable_timing=False) -> None:
        self._is_timed = not disable_timing
        self._recorded_at: float | None = None
        self._follows: list = []

    def record(self, stream=None) -> None:
        self._recorded_at = time.perf_counter()
        self._follows = list(_downloads_in_flight)

    @property
    def done(self) -> bool:
        _finish_downloads(among=self._follows)
        return True

    def synchronize(self) -> None:
        wait("Event.synchronize")


class Stream:
    def record(self, event=None) -> Event:
        event = event or Event(disable_timing=True)
        event.record()
        return event

    def synchronize(self) -> None:
        wait("Stream.synchronize")


def get_current_stream() -> Stream:
    return Stream()


def get_elapsed_time(start_event: Event, end_event: Event) -> float:
    if not all(event._is_timed and event._recorded_at for event in (start_event, end_event)):
        raise CUDARuntimeError("cudaErrorInvalidResourceHandle: both events must be recorded times")
    return (end_event._recorded_at - start_event._recorded_at) * 1000
