"""Chooses the backend, and brings any axes, strides and dtypes to the kernels' canonical form."""

from fastgrad.kernels import drafts, interface, locks, threads
from fastgrad.kernels.formulas import reducers

STATISTICS = reducers.STATISTICS
Array = interface.Array
Shape = tuple[int, ...]
Hidden = interface.Hidden
address, device_of, distance = interface.address, interface.device_of, interface.distance
atomic, lock = locks.atomic, locks.lock
cached_property, imported = locks.cached_property, locks.imported
drafted = drafts.drafted
get_num_threads = threads.get_num_threads
set_num_threads = threads.set_num_threads
