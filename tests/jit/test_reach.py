import collections
import contextlib
import dataclasses
import functools
import gc
import random
import sys
import textwrap
import threading
import tracemalloc
import types

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.jit.reach import reach

PRELUDE = """
import abc, collections, contextlib, contextvars, copy, dataclasses, datetime, enum, functools
import itertools, logging, math, operator, os, pathlib, queue, random, re, sys, threading, time
import types, typing, uuid, warnings, weakref
import numpy as np, scipy.sparse, scipy.special, scipy.stats
import fastgrad as fg
from fastgrad import nn
F = nn.functional
class Box:
    def __init__(self, **attributes): vars(self).update(attributes)
"""
TRAINING = """
model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4, 2))
optimizer = fg.optim.Adam(model.parameters())
def f():
    optimizer.zero_grad()
    F.cross_entropy(model(np.ones((2, 3), np.float32)), np.array([0, 1])).backward()
    optimizer.step()
"""
TRAINER = """
class Trainer(typing.Generic[typing.AnyStr], abc.ABC):
    def __init__(self):
        super().__init__()
        self.history, self.steps, self.scale, self.loader = [], 0, 2.0, iter([])
    def step(self): return self.scaled()
    def scaled(self): return self.scale
    def save(self): open(self.loader)
t = Trainer()
f = t.step
"""
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.spare, self.history, self.gain = nn.Linear(2, 2), [nn.ReLU()], [], 2
    def forward(self, x): return self.layer(x) * self.gain
    def train(self, path): open(path)
net = Net()
f = lambda: net(np.ones(2))
"""
CELL = """
def make():
    n = 1
    def put(v):
        nonlocal n
        n = v
    def drop():
        nonlocal n
        del n
    return (lambda: n), put, drop
f, put, drop = make()
"""
DATA = "@dataclasses.dataclass\nclass C: lr: float\nc = C(1.0)\n"
G = "k = 1\ndef g(x=0): return k\n"


def program(source):
    """Run `source` as a module, and return its globals."""
    space = {"__name__": "program"}
    exec(PRELUDE + textwrap.dedent(source), space)
    return space


def walked(source):
    space = program(source)
    found = reach(space["f"])
    assert found.obstacle is None
    assert found.holds()
    assert found.effect() is None
    return space, found


CHANGES = [
    ("k = 1; f = lambda: k", "k = 2", "k"),
    ("k = 1; f = lambda: k", "k = 1.0", "k"),
    ("k = 1; f = lambda: k", "k = True", "k"),
    ("k = 0.0; f = lambda: k", "k = -0.0", "k"),
    ("k = 1; f = lambda: k", "del k", "k"),
    ("k = (1, [2]); f = lambda: k", "k = (1, [2])", "k"),
    ("k = 1; f = lambda: [(lambda: k)() for _ in 'a']", "k = 2", "k"),
    ("f = lambda: later", "later = 1", "later"),
    ("f = lambda: abs(1)", "abs = max", "abs"),
    (CELL, "put(2)", "n"),
    (CELL, "drop()", "n"),
    (CELL + "drop()", "put(1)", "n"),
    ("def f(a=[1]): return a", "f.__defaults__[0][0] = 2", "f.__defaults__[0][0]"),
    ("def f(*, a=1): return a", "f.__kwdefaults__['a'] = 2", "f.__kwdefaults__['a']"),
    ("def f(): return 1", "f.__code__ = (lambda: 2).__code__", "f.__code__"),
    ("def f(): return f.k\nf.k = 1", "f.k = 2", "f.k"),
    (G + "f = functools.partial(g, 1)", "k = 2", "k"),
    (G + "f = functools.lru_cache(g)", "k = 2", "k"),
    (G + "f = functools.singledispatch(abs); f.register(int, g)", "k = 2", "k"),
    (G + "f = fg.grad(g)", "k = 2", "k"),
    (G + "f = fg.no_grad()(g)", "k = 2", "k"),
    (G + "f = fg.custom_vjp(np.sin, g)", "k = 2", "k"),
    (G + "f = contextlib.contextmanager(g)", "k = 2", "k"),
    (G + "f = np.vectorize(g)", "k = 2", "k"),
    (G + "f = np.frompyfunc(g, 1, 1)", "k = 2", "k"),
    (G + "class A: p = property(g)\na = A(); f = lambda: a.p", "k = 2", "k"),
    (G + "class A: p = functools.cached_property(g)\na = A(); f = lambda: a.p", "k = 2", "k"),
    (G + "class A: p = staticmethod(g)\nf = lambda: A.p()", "k = 2", "k"),
    (G + "class A: p = classmethod(g)\nf = A.p", "k = 2", "k"),
    (G + "class A: __neg__ = g\nclass B(A): pass\nb = B(); f = lambda: -b", "k = 2", "k"),
    (G + "class A: __init__ = g\nf = lambda: A()", "k = 2", "k"),
    (G + "class A: __init__ = g\na = A.__new__(A); f = lambda: a.__class__()", "k = 2", "k"),
    (G + "class M(type): __len__ = g\nclass A(metaclass=M): pass\nf = lambda: len(A)", "k=2", "k"),
    ("class A: k = 1\na = A(); f = lambda: a.k", "A.k = 2", "A.k"),
    ("class A: k = 1\na = A(); f = lambda: a.k", "a.k = 2", "a.k"),
    ("class A: k = 1\nclass B(A): pass\nb = B(); f = lambda: b.k", "B.k = 2", "B.k"),
    ("class A: k = 1\na = A(); f = lambda: a.k", "a.__class__ = Box", "a.__class__"),
    ("a = Box(k=1); f = lambda: a.k", "a.__dict__ = {'k': 2}", "a.__dict__"),
    ("a = Box(k=1); f = lambda: getattr(a, 'K'.lower())", "a.k = 2", "a.k"),
    ("a = Box(k=1); f = lambda: len(vars(a))", "a.other = 2", "a.other"),
    ("a = Box(k=1); f = lambda: copy.copy(a)", "a.k = 2", "a.k"),
    ("a = Box(k=1); f = lambda: '{0.k}'.format(a)", "a.k = 2", "a.k"),
    ("a = Box(k=1); get = operator.attrgetter('k'); f = lambda: get(a)", "a.k = 2", "a.k"),
    ("class A: __slots__ = 'k'\na = A(); f = lambda: a.k", "a.k = 2", "a.k"),
    ("class A: __slots__ = 'k'\na = A(); a.k = 1; f = lambda: a.k", "del a.k", "a.k"),
    ("a = dataclasses.make_dataclass('A', ['k'])(1); f = lambda: a.k", "a.k = 2", "a.k"),
    ("a = collections.namedtuple('A', 'k')([1]); f = lambda: a.k", "a.k[0] = 2", "a[0][0]"),
    ("a = enum.Enum('A', {'k': [1]}).k; f = lambda: a.value", "a.value[0] = 2", "a._value_[0]"),
    ("a = types.SimpleNamespace(k=1); f = lambda: a.k", "a.k = 2", "a.k"),
    ("a = threading.local(); a.k = 1; f = lambda: a.k", "a.k = 2", "a.k"),
    ("a = types.ModuleType('a'); a.k = 1; f = lambda: a.k", "a.k = 2", "a.k"),
    ("a = Box(k=1); r = weakref.ref(a); f = lambda: r().k", "a.k = 2", "r().k"),
    ("a = contextvars.ContextVar('a', default=1); f = lambda: a.get()", "a.set(2)", "a.get()"),
    ("a = {'scale': 1}; f = lambda: a", "a['scale'] = 2", "a['scale']"),
    ("a = {1: 0, 2: 0}; f = lambda: a", "a[1] = a.pop(1)", "a"),
    ("a = collections.OrderedDict(x=0, y=0); f = lambda: a", "a.move_to_end('x')", "a"),
    ("a = collections.UserDict(x=0); f = lambda: a", "a['x'] = 1", "a.data['x']"),
    ("a = {'x': 0}; p = types.MappingProxyType(a); f = lambda: p", "a['x'] = 1", "p['x']"),
    ("a, b = [1], []; f = lambda: (a, b)", "b.append(a.pop())", "a"),
    ("a = [1]; f = lambda: a", "a.append(1)", "a"),
    ("a = [1]; get = a.__getitem__; f = lambda: get(0)", "a[0] = 2", "get[0]"),
    ("a = {1}; f = lambda: a", "a.add(2)", "a"),
    ("a = collections.deque([1, 2]); f = lambda: a", "a.rotate()", "a[0]"),
    ("w = fg.tensor(1.0); w.gain = 1; f = lambda: w * w.gain", "w.gain = 2", "w.gain"),
    ("a = Box(k=1)\ndef f():\n match a:\n  case Box(k=1): pass", "a.k = 2", "a.k"),
    (G + "class A(typing.Generic[typing.AnyStr]): __init__ = g\nf = A[str]", "k = 2", "k"),
    (DATA + "f = lambda b: c == b", "c.lr = 2", "c.lr"),
    (TRAINER, "t.scale = 3.0", "self.scale"),
    (NET, "net.gain = 3", "net.gain"),
    (NET, "net.spare.clear()", "net.spare"),
    (NET, "net.layer.bias = None", "net.layer.bias"),
    (NET + "f = lambda: net.parameters()", "net.history.append(nn.ReLU())", "net.history"),
    *(
        (NET + f"net.head = None; f = lambda: net.{walk}", "net.head = nn.ReLU()", "net.head")
        for walk in ("modules()", "named_modules()", "apply(id)", "requires_grad_()")
    ),
    (TRAINING, "model[2].eval()", "model.2.training"),
    (TRAINING, "model[2].p = 0.5", "model.2.p"),
    (TRAINING, "model.append(nn.ReLU())", "model.4"),
    (TRAINING, "optimizer.param_groups[0]['params'].pop()", "optimizer.param_groups[0]['params']"),
    (TRAINING + "f = lambda: optimizer.lr", "optimizer.lr = 5", "optimizer.param_groups[0]['lr']"),
    (G + "class O(fg.optim.SGD): step = g\nf = O([np.ones(1)], 0.1).step", "k = 2", "k"),
]


@pytest.mark.parametrize(("source", "edit", "path"), CHANGES)
def test_a_change_fails_the_guard_and_is_named(source, edit, path):
    space, found = walked(source)
    exec(edit, space)
    assert not found.holds()
    assert found.change() == found.effect()
    assert found.change() in [(f"`{path}`", kind) for kind in ("python", "foreign")]


@pytest.mark.parametrize(
    ("array", "edit"),
    [
        ("np.zeros(3)", "a[1] = -0.0"),
        ("np.zeros(())", "a[()] = 1"),
        ("np.zeros((2, 3), order='F')", "a[1, 2] = 1"),
        ("np.arange(60000.).reshape(200, 100, 3)[::-1, ::2].transpose(1, 2, 0)", "a[-1, -1] = 1"),
        ("np.broadcast_to(b := np.arange(3), (2, 3))", "b[2] = 7"),
        ("np.zeros(3, 'M8[s]')", "a[0] = 1"),
        ("np.zeros(3, 'i1, f8')", "a[0] = 1"),
        ("np.zeros(0)", "a.flags.writeable = False"),
        ("np.zeros(6)", "a.resize(2, 3, refcheck=False)"),
        ("np.ma.array([1.0, np.nan], mask=[0, 0])", "a[0] = np.ma.masked"),
        ("scipy.sparse.csr_array(np.eye(2))", "a.data[0] = 2"),
        ("bytearray(2)", "a.append(0)"),
    ],
)
def test_an_array_is_compared_with_a_copy(array, edit):
    space, found = walked(f"a = {array}; f = lambda: a")
    exec(edit, space)
    assert not found.holds()
    assert found.change().kind == "array"
    assert found.change().path.startswith("`a")


@pytest.mark.parametrize("step", [1, 2])
def test_comparing_an_array_allocates_little(step):
    _, found = walked(f"a = np.ones(1 << 20)[::{step}]; f = lambda: a")
    tracemalloc.start()
    holds, (_, peak) = found.holds(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert holds
    assert peak < 1 << 18


HARMLESS = [
    ("k = 1000.5; f = lambda: k", "k = float('1000.5')"),
    ("k = [float('nan'), (10**9, 'a b')]; f = lambda: k", "k[:] = float('nan'), (10**9, 'a b')"),
    ("k = np.float32(1); f = lambda: k", "k = np.float32(1)"),
    ("data = iter([]); f = lambda x: (x.data, x.eval(), x.open, x.input)", "data = 1"),
    ("a = Box(k=1, other=1); f = lambda x: x.copy() * a.k", "a.other = a.new = 2"),
    ("w = fg.tensor([1.0], requires_grad=True); f = lambda: w.grad", "(w * w).sum().backward()"),
    (TRAINER, "t.history.append(1); t.steps += 1; Trainer.made = 1"),
    (TRAINER + DATA + "f = lambda x: (t.step(), c, type(x).__name__)", "t.history.append(1)"),
    (TRAINER + "Trainer.evaluate = Trainer.save; f = fg.grad(f)", "t.steps = 1"),
    (TRAINING + DATA + "g = f; f = lambda d: (g(), c, d['lr'])", "optimizer.lr = 0.5"),
    ("f = lambda d: np.log(d['load'])", ""),
    (NET, "net.history.append(1); f()"),
    (TRAINING, "f(); optimizer.lr = 0.5; f(); optimizer.load_state_dict(optimizer.state_dict())"),
    ("a = np.ones(2); o = fg.optim.SGD([a], 0.1); f = lambda g: o.step([g])", "f(np.ones(2))"),
    ("rng = np.random.default_rng(0); f = lambda: rng", "rng.normal(); np.random.rand()"),
    (G + "f = functools.singledispatch(g)", "f(1)"),
    ("log = logging.getLogger('a'); f = lambda: (log.debug('a'), print(file=sys.stderr))", "f()"),
    ("lock = threading.Lock(); f = lambda: (lock, warnings.warn, math.pi, typing.Any)", ""),
    ("a = pathlib.Path('a'), re.compile('a'), np.dtype('f4'), list[int]; f = lambda: a", "str(a)"),
    ("f = lambda x: scipy.stats.norm.logpdf(x) + scipy.special.gammaln(np.r_[x])", "f(1.0)"),
    ("d = scipy.stats.norm(0, 1); f = lambda x: d.logpdf(x)", "f(1.0)"),
    ("from fastgrad import exp, add; f = lambda x: add.reduce(exp(x)) + fg.sum(x)", "f([1.0])"),
    ("f = lambda x: np.linalg.inv(np.ma.log(x)) * np.finfo(np.float32).eps", ""),
    ("f = lambda x: getattr(np, 'exp')(x)", "f(1)"),
    ("import numba; k = 1; g = numba.njit(lambda: k); f = lambda: g()", "k = 2"),
    ("class J: is_jitted = True\nf = J(); f.__wrapped__ = lambda: f.plans; f.plans=1", "f.plans=2"),
    ("def f(x):\n if x: raise ValueError(x)\n with np.errstate(), fg.no_grad(): pass", "f(0)"),
]


@pytest.mark.parametrize(("source", "edit"), HARMLESS)
def test_what_cannot_matter_keeps_the_guard(source, edit):
    space, found = walked(source)
    exec(edit, space)
    assert found.holds()
    assert found.holds()
    assert found.change() is None


def test_a_new_base_class_fails_the_guard():
    space, found = walked("class A: k = 1\nclass B(A): pass\nf = lambda: B.k")
    space["B"].__bases__ = (space["Box"],)
    assert not found.holds()


def test_an_equal_value_does_not_hide_a_later_change():
    space, found = walked("k = 0.5; f = lambda: k")
    for k, expected in [("0.5", True), ("0.25", False), ("0.25", False), ("0.5", True)]:
        space["k"] = float(k)
        assert found.holds() == expected


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("f = lambda: time.time()", "time.time"),
        ("from time import perf_counter as f", "perf_counter"),
        ("f = lambda: datetime.datetime.now()", "now"),
        ("f = datetime.date.today", "today"),
        ("f = lambda: open('a')", "open"),
        ("f = lambda: input()", "input"),
        ("p = pathlib.Path('a'); f = lambda: p.read_text()", "read_text"),
        ("f = lambda: np.load('a')", "load"),
        ("f = lambda: np.loadtxt('a')", "loadtxt"),
        ("f = lambda: os.urandom(1)", "urandom"),
        ("f = lambda: uuid.uuid4()", "uuid4"),
        ("f = lambda: np.random.default_rng()", "default_rng"),
        ("f = lambda: np.random.seed(0)", "seed"),
        ("f = lambda: random.Random()", "Random"),
        ("r = random.SystemRandom(); f = lambda: r", "SystemRandom"),
        ("f = lambda: fg.manual_seed(0)", "manual_seed"),
        ("def f():\n import secrets\n return secrets.token_hex()\nimport secrets", "secrets"),
        ("c = itertools.count(); f = lambda: next(c)", "`c` is a"),
        ("c = (i for i in 'a'); f = lambda: next(c)", "`c` is a generator"),
        ("q = queue.Queue(); f = lambda: q.get()", "Queue"),
        ("f = lambda: eval('1')", "eval"),
        ("f = lambda: globals()", "globals"),
        ("import importlib; f = lambda: importlib.import_module('a')", "import_module"),
        ("f = lambda x: x.inplace_version", "inplace_version"),
        ("f = lambda x: fg.save(x, 'a')", "checkpoint"),
        ("f = lambda: fg.privacy.PrivateOptimizer", "privacy"),
        ("a = np.array([None]); f = lambda: a", "objects"),
        ("a = np.zeros(1, 'i4, i4')[0]; f = lambda: a", "void"),
        ("a = np.ones(2).flat; f = lambda: next(a)", "flatiter"),
        ("a = np.random.PCG64(0); f = lambda: a.random_raw()", "PCG64"),
        ("import numba.typed; a = numba.typed.List(); f = lambda: a", "numba"),
        ("f = lambda: threading.get_ident()", "get_ident"),
        ("import scipy.io; f = lambda: scipy.io.loadmat('a')", "loadmat"),
        ("a = [0] * 10**6; f = lambda: a", "items"),
        ("a = np.broadcast_to(0.0, 1 << 26); f = lambda: a", "wrap it in fg.asarray"),
        (TRAINING + "f = lambda: optimizer.state_dict()", "state_dict"),
    ],
)
def test_what_cannot_be_watched_is_an_obstacle(source, phrase):
    assert phrase in reach(program(source)["f"]).obstacle


def test_a_data_frame_is_an_obstacle_only_where_it_is_named():
    table = pytest.importorskip("pandas").DataFrame({"a": [1.0]})
    expected = "`table` is a pandas DataFrame, whose contents cannot be watched"
    assert reach(lambda: table["a"]).obstacle == expected
    space = program(TRAINER)
    space["t"].loader = table
    assert reach(space["f"]).obstacle is None


@pytest.mark.parametrize(
    ("source", "path", "kind"),
    [
        ("n = 0\ndef f():\n global n, m\n n += 1; m = 1", "`n`", "python"),
        ("a = Box(count=0)\ndef f(): a.count += 1; a.new = 1", "`a.count`", "python"),
        ("class A: n = 0\ndef f(): A.n += 1", "`A.n`", "python"),
        (CELL + "f = lambda: put(5)", "`n`", "python"),
        (CELL + "drop(); f = lambda: put(5)", "`n`", "python"),
        ("class A: __slots__ = 'k'\na = A()\ndef f(): a.k = 1", "`a.k`", "python"),
        ("a = [[1], {1}, {1: 2}]; f = lambda: [x.clear() for x in a]", "`a[0]`", "python"),
        ("a = np.arange(6).reshape(2, 3).T; f = lambda: a.fill(0)", "`a`", "array"),
        ("rng = np.random.default_rng(0); f = lambda: rng.normal()", "generator `rng`", "draw"),
        ("rng = np.random.RandomState(0); f = lambda: rng.normal()", "generator `rng`", "draw"),
        ("rng = random.Random(0); f = lambda: rng.gauss()", "generator `rng`", "draw"),
        ("f = lambda: np.random.normal()", "random", "draw"),
        ("f = lambda: scipy.stats.norm.rvs()", "numpy.random", "draw"),
        ("f = lambda: random.random()", "random", "draw"),
        (TRAINING + "def f(): optimizer.lr = 0.5", "['lr']", "python"),
    ],
)
def test_an_effect_is_noticed_and_undone(source, path, kind):
    space, found = walked(source)
    space["f"]()
    assert path in found.effect().path
    assert found.effect().kind == kind
    found.restore()
    assert found.effect() is None
    assert found.holds()


@pytest.mark.parametrize(
    "source",
    [
        "class A: p = functools.cached_property(lambda self: 1)\na = A(); f = lambda: a.p",
        "g = functools.cache(lambda: [1]); f = lambda: g()",
        "g = functools.lru_cache(lambda: [1]); f = lambda: g()",
        "a = scipy.sparse.csr_array(([1.], [0], [0, 1])); f = lambda: a.has_sorted_indices",
        "a = Box(); f = lambda: copy.copy(a)",
    ],
)
def test_a_lazy_cache_is_told_apart_and_settles(source):
    space, found = walked(source)
    space["f"]()
    assert found.effect().kind == "cache"
    again = reach(space["f"])
    space["f"]()
    assert again.obstacle is None
    assert again.effect() is None


@pytest.mark.parametrize("size", [None, 4])
def test_a_cached_result_is_watched(size):
    space, found = walked(f"f = functools.lru_cache({size})(lambda: np.ones(1)); a = f()")
    space["a"][0] = 2
    assert not found.holds()


def test_the_environment_and_a_module_imported_inside_are_watched(monkeypatch):
    _, found = walked("f = lambda: os.getenv('A_SCALE')")
    monkeypatch.setenv("A_SCALE", "2")
    assert not found.holds()
    source = "def f():\n from a_setting import k\n return k"
    _, found = walked(source)
    monkeypatch.setitem(sys.modules, "a_setting", module := types.ModuleType("a_setting"))
    assert found.change().kind == "cache"
    _, found = walked(source)
    module.k = 1
    assert found.change().path == "`a_setting.k`"


def test_tensors_and_optimizers_are_listed_once_and_arguments_are_roots():
    space = program(TRAINING)
    model, optimizer = space["model"], space["optimizer"]
    for found in reach(space["f"]), reach(lambda o: o.step(), {"o": optimizer}):
        assert sorted(map(id, found.tensors)) == sorted(map(id, model.parameters()))
        assert found.optimizers == [optimizer]


def test_another_thread_does_not_pass_for_this_one():
    _, found = walked("a = threading.local(); a.k = 1; f = lambda: a.k")
    seen = []
    thread = threading.Thread(target=lambda: seen.append(found.holds()))
    thread.start()
    thread.join()
    assert seen == [False]
    assert found.holds()


def test_no_code_of_the_users_runs():
    space = program("""
        def trap(*args): raise SystemExit
        names = "getattribute getattr eq hash repr iter len bool call array".split()
        traps = {f"__{name}__": trap for name in names}
        Meta = type("Meta", (type,), {k: v for k, v in traps.items() if k != "__call__"})
        traps.update(__class__=property(trap), k=property(trap), keys=trap, items=trap, get=trap)
        a = [Meta("A", (base,), traps)() for base in (object, list, dict, set, tuple, float)]
        a.append(np.ones(2).view(type("A", (np.ndarray,), traps)))
        f = lambda: a[0].k
    """)
    found = reach(space["f"])
    assert found.obstacle is None
    assert found.holds()
    space["a"][0] = space["a"][1]
    assert not found.holds()
    assert found.change().path == "`a[0]`"


def test_a_deep_structure_does_not_overflow_the_stack():
    nest = innermost = []
    for _ in range(5000):
        nest = [nest]
    found = reach(lambda: nest)
    innermost.append(nest)
    assert found.obstacle is None
    assert not found.holds()


class Plain:
    def __init__(self, item):
        self.item = item


class Slotted:
    __slots__ = ("item",)
    __init__ = Plain.__init__


@dataclasses.dataclass
class Record:
    item: object


def closed_over(item):
    def get():
        return item

    return get, functools.partial(setattr, get.__closure__[0], "cell_contents")


def wrapped(rng, item):
    """Return a random holder of `item`, and a call that replaces the item, or None."""
    match rng.randrange(5):
        case 0:
            holder = rng.choice([list, collections.deque, collections.UserList])([0, item])
            return holder, functools.partial(holder.__setitem__, 1)
        case 1:
            holder = rng.choice([dict, collections.OrderedDict, collections.ChainMap])({"a": item})
            return holder, functools.partial(holder.__setitem__, "a")
        case 2:
            holder = rng.choice([Plain, Slotted, Record, types.SimpleNamespace])(item=item)
            return holder, functools.partial(setattr, holder, "item")
        case 3:
            return closed_over(item)
    holders = (item,), functools.partial(print, item), lambda x=item: x, slice(item)
    return rng.choice([*holders, fg.grad(lambda: item), contextlib.nullcontext(item)]), None


@pytest.mark.parametrize("seed", range(100))
def test_any_change_in_a_random_nest_is_seen(seed):
    rng = random.Random(seed)
    array, numbers = np.zeros(3), {1}
    nests, edits = [array, numbers, 1.5], [array.fill, numbers.add]
    for _ in range(rng.randrange(1, 12)):
        rng.shuffle(nests)
        item = [nests.pop(), nests.pop()] if len(nests) > 1 and rng.random() < 0.3 else nests.pop()
        holder, edit = wrapped(rng, item)
        nests.append(holder)
        edits += [edit] if edit else []
    found = reach(lambda: nests[0].item)
    assert found.obstacle is None
    assert found.holds()
    rng.choice(edits)(7)
    assert not found.holds()
    is_foreign = found.change().kind == "foreign"
    found.restore()
    assert found.holds() != is_foreign


@pytest.mark.parametrize("kind", ["WeakKeyDictionary", "WeakSet"])
def test_what_the_cycle_collector_changes_during_the_walk_is_no_error(kind):
    space = program(f"""
        boxes = [Box() for _ in range(3000)]
        held = weakref.{kind}(dict.fromkeys(boxes))
        f = lambda: held
    """)
    boxes, thresholds = space["boxes"], gc.get_threshold()

    def drop_one(phase, _):
        del boxes[-1:]

    gc.callbacks.append(drop_one)
    gc.set_threshold(200)
    try:
        found = reach(space["f"])
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(drop_one)
    assert len(boxes) < 3000
    assert found.obstacle is None
