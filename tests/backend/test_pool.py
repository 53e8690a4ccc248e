import numpy as np

from fastgrad.backend import address
from fastgrad.backend.device import pool


def large():
    return pool.empty(np, (2**12, 2**10 + 1), np.dtype(float))


def test_a_block_is_reused_only_once_every_view_of_it_is_gone():
    first = large()
    start, view = address(first), first.T[1:].view(np.int64)
    view[...] = 7
    del first
    second = large()
    second[...] = 0
    assert (view == 7).all()
    del view
    assert address(large()) == start


def test_a_long_array_starts_on_a_cache_line():
    arrays = [pool.empty(np, (3, 10_000 + n), np.dtype("f4")) for n in range(8)]
    assert [array.ctypes.data % 64 for array in arrays] == [0] * 8
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)


def test_medium_blocks_are_reused_up_to_a_limit(monkeypatch):
    monkeypatch.delattr("mmap.MADV_FREE", raising=False)  # Some builds of Python lack it.

    def medium():
        return pool.empty(np, (2**19,), np.dtype(float))

    pool.release()
    arrays = [medium()[1:] for _ in range(40)]
    starts = list(map(address, arrays))
    assert len(set(starts)) == 40
    del arrays
    assert 2**26 < sum(len(block) for own in pool._spare_medium.values() for block in own) <= 2**27
    assert address(medium()[1:]) in starts
