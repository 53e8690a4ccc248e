import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, get, put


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


@pytest.mark.parametrize("move", [np.array, put])
@pytest.mark.parametrize("steps", [(), (2,), (9,)])
def test_from_factors_gives_arrays_by_position(rng, move, steps):
    x, g = move(rng.normal(size=(3, *steps, 5))), move(rng.normal(size=(3, *steps, 4)))
    weight, bias = get(fg.per_sample.outer(x, g)), get(g).reshape(3, -1, 4).sum(1)
    grads = fg.per_sample.from_factors([(x, g), (g, x)], bias=True)
    x[...] = 0
    assert type(grads[0]) is type(grads.norms()) is type(grads.clipped_sum(1)[3]) is type(x)
    assert_close(grads[0], weight)
    assert_close(grads[1], bias)
    assert_close(grads[2], weight.swapaxes(1, 2))
    squares = 2 * (weight**2).sum((1, 2)) + (bias**2).sum(1) + (get(grads[3]) ** 2).sum(1)
    assert_close(grads.norms(), np.sqrt(squares))
    assert_close(grads.weighted_sum([1, 0, 2])[0], weight[0] + 2 * weight[2])


def test_from_factors_checks_its_layers():
    pair = np.ones((3, 2)), np.ones((3, 4))
    for layers in ([], [pair, (np.ones((2, 2)),) * 2]):
        with pytest.raises(ValueError, match="one batch size"):
            fg.per_sample.from_factors(layers)
    assert fg.per_sample.from_factors([(np.ones((0, 2)), np.ones((0, 4)))])[0].shape == (0, 4, 2)
