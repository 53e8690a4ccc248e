import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, put


@pytest.mark.parametrize("move", [np.array, put])
@pytest.mark.parametrize("lead", [(3,), (3, 2)])
def test_outer_runs_where_the_inputs_live(rng, move, lead):
    inputs, grad_outputs = rng.normal(size=(*lead, 4)), rng.normal(size=(*lead, 5))
    result = fg.per_sample.outer(move(inputs), grad_outputs)
    assert type(result) is type(move(inputs))
    assert_close(result, grad_outputs.reshape(3, -1, 5).mT @ inputs.reshape(3, -1, 4))


def test_outer_checks_shapes():
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(2, 4\)"):
        fg.per_sample.outer(np.ones((3, 4)), np.ones((2, 4)))
