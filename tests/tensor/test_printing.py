import numpy as np
import pytest

import fastgrad as fg


@pytest.mark.parametrize("array", [np.eye(2), np.arange(5000), np.float32(0.1), np.zeros((0, 2))])
def test_str_is_numpys(array):
    assert str(fg.tensor(array)) == str(array)


def test_repr_says_what_is_not_implied():
    assert repr(fg.tensor([1, 2])) == "Tensor([1, 2])"
    assert repr(fg.eye(2, dtype=np.float32, requires_grad=True)) == (
        "Tensor([[1., 0.],\n        [0., 1.]], dtype=float32, requires_grad=True)"
    )


def test_a_scalar_takes_a_format():
    assert f"{fg.tensor(0.125, requires_grad=True):.2f}" == "0.12"


def test_hidden_entries_print_as_dashes_and_do_not_affect_the_format():
    masked = fg.masked_tensor([1.5, 1e300, 10], [True, False, True])
    assert repr(masked) == "MaskedTensor([ 1.5,   --, 10. ])"
    assert f"{masked.keep([False]).sum():.2f}" == "--"
    long = fg.masked_tensor(np.arange(2000), np.arange(2000) % 2 == 0)
    assert str(long) == "[   0   --    2 ...   -- 1998   --]"
