"""Random programs of views, writes and masks; and random changes to what a function reaches."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import rule

import fastgrad as fg
from tests.autograd import test_random_programs as eager
from tests.jit.support import assert_alike, assert_replayed
from tests.support import EMULATED


class Programs(eager.Programs):
    """The engine's own random programs, replayed at another point with gaps in other places."""

    @rule(data=st.data())
    def mask(self, data):
        i, _ = self.pick(data)

        def step(v):
            if isinstance(v[i], fg.Tensor):
                kept = fg.as_masked_tensor(v[i], v[i].detach() > 0)
                v.append(np.sqrt(kept).filled(0).copy())
            else:
                v.append(np.sqrt(np.maximum(v[i], 0)).copy())

        self.add(step)

    def teardown(self):
        if not hasattr(self, "twins"):
            return
        parts = {name: getattr(self, name) for name in ("leaf_layout", "base_layout", "steps")}
        program, variables_of = types.SimpleNamespace(**parts), eager.Programs.run

        def run(point):
            variables = variables_of(program, point, fg)
            sum((np.sin(v) * (i + 1)).sum() for i, v in enumerate(variables)).backward()
            return [v.detach() for v in variables], variables[0].grad

        jitted, point = fg.jit(run), fg.tensor(self.point[::-1] - 0.25)
        jitted(fg.tensor(self.point))
        assert_alike(jitted(point), run(point))
        assert_replayed(jitted, point)


def _run(examples):
    from hypothesis.stateful import run_state_machine_as_test

    run_state_machine_as_test(
        Programs, settings=settings(max_examples=examples, stateful_step_count=10)
    )


@pytest.mark.thorough
def test_random_programs(form):
    _run(2 if EMULATED else 60 if form == "scalar steps" else 12)


SHAPE = 6, 8
KEYS = st.sampled_from([np.s_[:3], np.s_[3:], np.s_[1:4], np.s_[::2], np.s_[::-2], np.s_[4:1:-1]])
MOVES = {
    "add": lambda a, b: np.add(a, b, out=a),
    "assign": lambda a, b: a.__setitem__(..., b * 0.5),
    "copy": lambda a, b: a.__setitem__(..., b),
    "rows": lambda a, b: a.__isub__(b.mean(1, keepdims=True)),
    "columns": lambda a, b: a[0].__iadd__(b.sum(0)),
    "entry": lambda a, b: a.__setitem__((1, 2), b[2, 1] + 1),
    "sort": lambda a, b: a.sort(),
}


@settings(max_examples=3 if EMULATED else 25)
@given(st.lists(st.tuples(st.sampled_from(sorted(MOVES)), st.booleans(), KEYS, KEYS), max_size=8))
def test_overlapping_writes_to_plain_arrays_keep_their_order(moves):
    def run(x, y):
        y = np.tile(y, 4)
        for name, swaps, here, there in moves:
            MOVES[name]((y if swaps else x)[here], x[there] if name != "add" else y[there])
        return y

    jitted, rng = fg.jit(run), np.random.default_rng(0)
    for _ in range(2):
        ours, y = rng.normal(size=(6, 32)), rng.normal(size=SHAPE)
        theirs = ours.copy()
        assert_alike((jitted(ours, y), ours), (run(theirs, y), theirs))
    assert_replayed(jitted, ours, y)


class Settings:
    scale = 1.0

    def __init__(self):
        self.table, self.items, self.weights = np.ones(3), [1.0, {"k": 2}], fg.ones(3)
        self.layer, self.shape = fg.nn.Dropout(1.0), np.sin

    def __call__(self, x):
        terms = self.table.cumsum() * self.scale + self.items[0] * len(self.items[1])
        return self.shape(x) * terms * self.weights + self.layer(x)


EDITS = {
    "attribute": lambda s, n: setattr(s, "scale", n),
    "array in place": lambda s, n: s.table.__setitem__(1, n),
    "array": lambda s, n: setattr(s, "table", np.full(3, n)),
    "item": lambda s, n: s.items.__setitem__(0, n),
    "key": lambda s, n: s.items[1].update({n: 0}),
    "tensor in place": lambda s, n: s.weights.fill(n),
    "tensor's data": lambda s, n: s.weights.data.fill(n),
    "tensor": lambda s, n: setattr(s, "weights", fg.full(3, n)),
    "training": lambda s, n: s.layer.train(n > 0),
    "function": lambda s, n: setattr(s, "shape", lambda x: x * n),
    "nothing": lambda s, n: None,
}


@settings(max_examples=5 if EMULATED else 60)
@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.sampled_from([-1.0, 0.5, 3.0]))))
def test_a_change_between_calls_always_gives_the_eager_answer(edits):
    state, x = Settings(), fg.tensor([1.0, 2.0, 3.0])
    jitted = fg.jit(state)
    jitted(x)
    assert_replayed(jitted, x)
    for name, number in edits:
        EDITS[name](state, number)
        assert_alike(jitted(x), state(x))
