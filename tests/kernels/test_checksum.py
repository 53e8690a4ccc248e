import numpy as np
import pytest

from fastgrad.backend.device.choice import kernels_for
from fastgrad.backend.launch.checksum import checksum
from fastgrad.kernels.interface.checksum import CHECKSUM_LANES
from tests.support import assert_equal, put


@pytest.mark.parametrize(("blocks", "steps"), [(1, 1), (3, 5), (40, 64)])
def test_each_lane_absorbs_its_words_in_turn(rng, blocks, steps):
    words = rng.integers(2**32, size=(blocks, steps, CHECKSUM_LANES), dtype=np.uint32)
    expected = np.zeros((blocks, CHECKSUM_LANES), object)
    for step in range(steps):
        mixed = (expected + words[:, step].astype(object) * 0x85EBCA77) % 2**32
        expected = (mixed * 2**13 + mixed // 2**19) * 0x9E3779B1 % 2**32
    out = put(np.ones((blocks, CHECKSUM_LANES), np.uint32))
    kernels_for(out).checksum(put(words), out)
    assert_equal(out, expected.astype(np.uint32))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_moves_signs_and_single_entries_change_a_checksum(rng, dtype):
    x = rng.normal(size=(1 << 20) // np.dtype(dtype).itemsize + 3).astype(dtype)
    changed = [x, -x, x * 2, x[::-1].copy(), *(np.roll(x, n) for n in (1, 32, 128, 8192))]
    changed += [np.where(np.arange(x.size) == i, np.nan, x) for i in (0, 77_777, x.size - 1)]
    assert len({checksum(each) for each in changed}) == len(changed)
    assert checksum(x.copy()) == checksum(x) == checksum(np.broadcast_to(x, (2, x.size)))
    assert checksum(np.repeat(x, 2)[::2]) is None
