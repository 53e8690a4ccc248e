"""A state machine that grows a family of views and writes through it, beside NumPy twins."""

import contextlib
import operator

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import fastgrad as fg
from tests.autograd.moves import diagonal, whole_views
from tests.support import assert_equal

AUGMENTED = st.sampled_from([operator.iadd, operator.isub, operator.imul])
NUMBERS = st.sampled_from([-1.5, 0.5, 1.0])


class Family(RuleBasedStateMachine):
    recording = True

    def mode(self):
        return contextlib.nullcontext() if self.recording else fg.no_grad()

    @initialize(shape=st.sampled_from([(4,), (3, 3), (2, 3), (2, 1, 3), (2, 2, 2)]))
    def start(self, shape):
        twin = np.linspace(-1, 1, np.prod(shape)).reshape(shape).copy()
        self.leaf = fg.tensor(twin, requires_grad=True)
        self.members = [(+self.leaf, twin)]
        self.writes = 0

    def pick(self, data):
        return data.draw(st.sampled_from(self.members))

    def on_both(self, write, *pairs, writes=1):
        """Write to the tensor, and to its twin from copies of the sources."""
        (tensor, twin), *sources = pairs
        with self.mode():
            write(tensor, *(source for source, _ in sources))
        with np.errstate(all="ignore"):
            write(twin, *(source.copy() for _, source in sources))
        self.writes += writes

    def overlapping(self, data, shape):
        """Another member, in this shape. Bounded, so that products stay finite."""
        tensor, twin = self.pick(data)
        if np.abs(twin).max() > 4:
            tensor, twin = np.sign(tensor), np.sign(twin)
        return tensor.reshape(shape), twin.reshape(shape)

    @rule(data=st.data())
    def take_view(self, data):
        tensor, twin = self.pick(data)
        move = data.draw(whole_views(twin.shape))
        with self.mode():
            view, twin_view = move(tensor), move(twin)
        if np.shares_memory(twin_view, twin):
            self.members.append((view, twin_view))
        else:
            assert view.base is None
            assert not np.shares_memory(view, tensor)

    @rule(data=st.data(), augment=AUGMENTED, number=NUMBERS)
    def augment_by_scalar(self, data, augment, number):
        self.on_both(lambda x: augment(x, number), self.pick(data))

    @rule(data=st.data(), augment=AUGMENTED)
    def augment_by_member(self, data, augment):
        target = self.pick(data)
        self.on_both(augment, target, self.overlapping(data, target[1].shape))

    @rule(data=st.data(), key=st.sampled_from([..., np.s_[::-1]]))
    def assign_whole(self, data, key):
        target = self.pick(data)
        source = self.overlapping(data, target[1].shape)
        self.on_both(lambda x, y: x.__setitem__(key, y), target, source)

    @rule(data=st.data(), row=st.sampled_from([0, -1, [0]]))
    def assign_row(self, data, row):
        target = self.pick(data)
        source = self.overlapping(data, target[1].shape)
        self.on_both(lambda x, y: x.__setitem__(row, y[-1]), target, source)

    @rule(data=st.data(), number=NUMBERS)
    def augment_rows(self, data, number):
        def write(x):
            x[:1] *= number

        self.on_both(write, self.pick(data), writes=2)

    @rule(data=st.data(), number=NUMBERS)
    def assign_diagonal(self, data, number):
        if (target := self.pick(data))[1].ndim > 1:
            self.on_both(lambda x: diagonal(x).fill(number), target)

    @rule(data=st.data(), ufunc=st.sampled_from([np.add, np.multiply, np.maximum]))
    def write_with_out(self, data, ufunc):
        target = self.pick(data)
        sources = [self.overlapping(data, target[1].shape) for _ in range(2)]
        self.on_both(lambda x, a, b: ufunc(a, b, out=x), target, *sources)

    @invariant()
    def agrees_with_numpy(self):
        base, _ = self.members[0]
        for tensor, twin in self.members:
            assert_equal(tensor, twin)
            assert tensor.base is (None if tensor is base else base)
            assert np.shares_memory(tensor, base)
            assert tensor.inplace_version == self.writes
            assert tensor.requires_grad == (self.recording or tensor is base)

    def teardown(self):
        if not hasattr(self, "members"):
            return
        tensors = [tensor for tensor, _ in self.members]
        base, last = tensors[0], tensors[-1]
        last.backward(last.data)
        for tensor in tensors:
            assert_equal(tensor.grad, tensor.data)
            assert tensor.grad.base is (None if tensor is base else base.grad)
            assert np.shares_memory(tensor.grad, base.grad)
        assert self.leaf.grad is not None
        _ = last[...], last.detach(), last.numpy()
        assert last.gradient() is not None
        _ = +tensors[len(tensors) // 2]
        assert all(tensor.gradient() is None for tensor in tensors)


class FamilyUnderNoGrad(Family):
    """Views stay untracked, and writes leave the base's history as it was."""

    recording = False

    def teardown(self):
        if hasattr(self, "members"):
            self.members[0][0].backward()
            assert_equal(self.leaf.grad, np.ones(self.leaf.shape))


TestFamily = Family.TestCase
TestFamilyUnderNoGrad = FamilyUnderNoGrad.TestCase


def test_a_column_that_is_a_leaf_shares_its_gradient_with_its_views():
    column = fg.zeros((3, 100))[:, 7].requires_grad_()
    (column[2] * 5 + column.sum()).backward()
    held = column.grad
    assert_equal(column[1:].grad, [1, 6])
    held *= 2
    assert_equal(column.grad, [2, 2, 12])
