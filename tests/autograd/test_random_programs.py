"""A state machine that writes programs of views, nonlinear steps and recorded writes.

At the end the program's gradient is checked against finite differences of its NumPy twin, and
against forward mode.
"""

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import fastgrad as fg
from tests.autograd.moves import layouts, partial_views, whole_views
from tests.support import assert_close

SMOOTH = st.sampled_from([np.sin, np.tanh, lambda x: np.exp(-x * x), lambda x: x / np.hypot(x, 1)])


def fitted(source, shape):
    """`source` itself if it has that shape, else a scalar that depends on all of it."""
    return source if source.shape == shape else np.cos(source).mean()


class Programs(RuleBasedStateMachine):
    @initialize(data=st.data(), shape=st.sampled_from([(5,), (3, 3), (2, 4), (2, 3, 2)]))
    def start(self, data, shape):
        self.point = np.random.default_rng(len(shape)).normal(size=shape)
        self.leaf_layout, self.base_layout = (data.draw(layouts(len(shape))) for _ in range(2))
        self.steps = []
        self.twins = self.run(self.point, np)

    def run(self, point, library):
        """Return the program's variables: a leaf, a writable copy of it, and each step's result."""
        leaf = self.leaf_layout(library.zeros, point.shape)
        base = self.base_layout(library.zeros, point.shape)
        leaf[...] = point
        if library is fg:
            leaf, base = leaf.requires_grad_(), base.detach()
        base[...] = leaf
        variables = [leaf, base]
        for step in self.steps:
            step(variables)
        return variables

    def add(self, step):
        self.steps.append(step)
        step(self.twins)

    def pick(self, data, writable=False):
        def allowed(twin):
            return twin.flags.writeable and not np.shares_memory(twin, self.twins[0])

        choices = [i for i, twin in enumerate(self.twins) if not writable or allowed(twin)]
        i = data.draw(st.sampled_from(choices))
        return i, self.twins[i].shape

    @rule(data=st.data())
    def take_view(self, data):
        i, shape = self.pick(data)
        move = data.draw(whole_views(shape) | partial_views(shape))
        self.add(lambda v: v.append(move(v[i])))

    @rule(data=st.data())
    def broadcast(self, data):
        i, shape = self.pick(data)
        if len(shape) < 3:
            self.add(lambda v: v.append(np.broadcast_to(v[i], (2, *shape))))

    @rule(data=st.data(), function=SMOOTH)
    def compute(self, data, function):
        (i, shape), (j, _) = self.pick(data), self.pick(data)
        # In C order, since which reshapes are views must not depend on the array library.
        self.add(lambda v: v.append(function(v[i] * fitted(v[j], shape)).copy()))

    @rule(data=st.data(), function=SMOOTH)
    def multiply_in_place(self, data, function):
        (i, shape), (j, _) = self.pick(data, writable=True), self.pick(data)
        self.add(lambda v: v[i].__imul__(function(fitted(v[j], shape))))

    @rule(data=st.data())
    def assign(self, data):
        (i, shape), (j, _) = self.pick(data, writable=True), self.pick(data)

        def step(v):
            source = fitted(v[j], shape)
            v[i][...] = source if isinstance(source, fg.Tensor) else source.copy()

        self.add(step)

    @rule(data=st.data())
    def assign_repeated_rows(self, data):
        (i, _), (j, _) = self.pick(data, writable=True), self.pick(data)
        self.add(lambda v: v[i].__setitem__([0, -1, 0], v[i][[-1, 0, -1]] * fitted(v[j], None)))

    @rule(data=st.data())
    def write_with_out(self, data):
        i, _ = self.pick(data, writable=True)
        self.add(lambda v: np.tanh(v[i][::-1], out=v[i]))

    def teardown(self):
        if not hasattr(self, "twins"):
            return

        def loss(variables):
            rng = np.random.default_rng(0)
            return sum((np.sin(v) * rng.normal(size=v.shape)).sum() for v in variables)

        variables = self.run(self.point, fg)
        for tensor, twin in zip(variables, self.twins, strict=True):
            assert_close(tensor, twin)
        loss(variables).backward()
        estimate = np.zeros_like(self.point)
        for place in np.ndindex(estimate.shape):
            step = np.zeros_like(estimate)
            step[place] = 1e-6
            above, below = (loss(self.run(self.point + s, np)) for s in (step, -step))
            estimate[place] = (above - below) / 2e-6
        assert_close(variables[0].grad, estimate, rtol=1e-5, atol=1e-6)

        def f(point):
            return loss(self.run(point, fg))

        # Forward mode records the backward pass, and the gradient of that records it twice.
        direction = np.cos(np.arange(estimate.size)).reshape(estimate.shape)
        slope = fg.value_and_grad(lambda v: fg.jvp(f, [self.point], [v])[1])(direction)
        assert_close(slope[0], (variables[0].gradient() * direction).sum())
        assert_close(slope[1], variables[0].grad)


TestPrograms = Programs.TestCase
