"""A strict stand-in for CuPy, on NumPy and the emulator.

It offers what `allowed.py` lists. Each call must also bind to the real package's signature. Where
CuPy raises, it raises the same kind of error; where CuPy would silently go wrong, it raises Hazard.
"""

import ctypes

from .. import real
from .array import Hazard
from .modules import MODULES, cupy, cupyx
from .stream import host_waits, recorded

__all__ = ["Hazard", "cupy", "cupyx", "device_answers", "host_waits", "install", "recorded"]


def install() -> None:
    """Make `import cupy` and `import cupyx` give the stand-in, for the rest of this process."""
    real.displace(MODULES)


def device_answers() -> bool:
    """Whether there is a real GPU. Asks the driver directly, and imports nothing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0
