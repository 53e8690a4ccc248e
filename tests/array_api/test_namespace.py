"""The namespace against `array-api-strict`: its names, its signatures and its results."""

import inspect

import array_api_strict as strict
import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, get

ours = fg.zeros(1).__array_namespace__()
COMPLEX = {"complex64", "complex128", "fft"}
NAMES = [n for n in strict.__all__ if "strict" not in n.lower() and n not in COMPLEX]
NAMES = [n for n in NAMES if n not in ("Device", "__version__")]  # These are strict's own too.
ARRAY = [
    name
    for name in vars(type(strict.asarray(0)))
    if name not in ("__buffer__", "__complex__", "__new__", "__firstlineno__", "__annotations__")
    and (name[0] != "_" or name.endswith("__"))
    and name not in ("__static_attributes__", "__annotate_func__", "__annotations_cache__")
]
OWNERS = {
    "": (strict, ours, NAMES),
    "linalg.": (strict.linalg, ours.linalg, strict.linalg.__all__),
    "info.": (
        (info := strict.__array_namespace_info__()),
        ours.__array_namespace_info__(),
        [name for name in dir(info) if name[0] != "_"],
    ),
    "tensor.": (strict.ones((1, 1)), fg.ones((1, 1)), ARRAY),
}
MEMBERS = {key + name: (a, b, name) for key, (a, b, names) in OWNERS.items() for name in names}


def test_the_version_is_stricts():
    assert ours is fg.array_api
    assert ours.__array_api_version__ == strict.__array_api_version__
    assert fg.zeros(1).__array_namespace__(api_version="2022.12") is ours
    with pytest.raises(ValueError, match="api_version"):
        fg.zeros(1).__array_namespace__(api_version="2030.12")


@pytest.mark.parametrize("member", MEMBERS)
def test_each_name_is_there_and_takes_the_standards_arguments(member):
    owner, our_owner, name = MEMBERS[member]
    theirs, function = getattr(owner, name), getattr(our_owner, name)
    if not inspect.isfunction(getattr(theirs, "__func__", theirs)) or name in vars(object):
        return
    signature = inspect.signature(function)
    for position, parameter in enumerate(inspect.signature(theirs).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            signature.bind(0, 1, 2)
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            signature.bind_partial(*range(position + 1))
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            signature.bind_partial(**{parameter.name: 0})
    parameters = inspect.signature(theirs).parameters.values()
    signature.bind(*(0 for p in parameters if p.default is p.empty and "VAR" not in p.kind.name))


def assert_same(found, wanted):
    if isinstance(wanted, tuple | list):
        assert isinstance(found, tuple)
        assert getattr(found, "_fields", None) == getattr(wanted, "_fields", None)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif hasattr(wanted, "__array_namespace__"):
        wanted = np.from_dlpack(wanted)
        assert (type(found), found.dtype, found.shape) == (fg.Tensor, wanted.dtype, wanted.shape)
        assert_close(found, wanted, 1e-5, 1e-6)
    else:
        assert (type(found), found) == (type(wanted), wanted)


def evaluated(xp, expression):
    """Evaluate with the namespace's names, and some small arrays of its own."""
    arrays = {
        "x": np.float32([[0.5, -2, 0.5], [3, 0, -1]]),
        "v": np.array([2.0, 0.25, 2, -1]),
        "a": np.array([[4.0, 1], [1, 3]]),
        "i": np.int8([[1, 0, 2], [2, 2, 1]]),
        "k": np.array([1, 0, 1]),
    }
    names = {name: getattr(xp, name) for name in NAMES}
    return eval(expression, names | {n: xp.asarray(x, copy=True) for n, x in arrays.items()})


REDUCTIONS = "all any argmax argmin count_nonzero max mean min prod std sum var"
CALLS = [
    *(f"{f}(x), {f}(x, axis=1, keepdims=True)" for f in REDUCTIONS.split()),
    *(f"{f}((2, 3)), {f}(2, dtype=int8, device=x.device)" for f in ("zeros", "ones")),
    *(f"{f}_like(x), {f}_like(x, dtype=bool, device=x.device)" for f in ("zeros", "ones")),
    *(
        f"{f}(x), {f}(x, axis=0), {f}(x, descending=True), {f}(i, axis=0, descending=True)"
        for f in ("sort", "argsort")
    ),
    *(
        f"{f}(v), {f}(i, axis=-1, include_initial=True), {f}(x, axis=0, dtype=float64)"
        for f in ("cumulative_sum", "cumulative_prod")
    ),
    *(f"unique_{part}(x)" for part in ("all", "counts", "inverse")),
    *"""
    sort(unique_values(i)), unique_counts(asarray([nan, 1, nan]))
    asarray(1), asarray(1.0), asarray([[True]]), asarray(x, dtype=float64), from_dlpack(x)
    arange(3), arange(1, stop=2, step=0.25, dtype=float32), linspace(0, 1, num=3, endpoint=False)
    empty(2).dtype == float64, empty_like(i).shape, eye(2), eye(2, 3, k=1, dtype=int8)
    full(2, 1), full((1, 2), fill_value=0.5), full_like(i, fill_value=7), full(1, True)
    meshgrid(v, v[:2]), meshgrid(k, k, indexing="ij"), tril(x, k=1), triu(x)
    astype(i, float32), astype(x, bool, copy=False, device=x.device)
    broadcast_arrays(x, k), broadcast_shapes((2, 1), (3,)), broadcast_to(k, shape=(2, 3))
    can_cast(i, int16), can_cast(float64, float32), isdtype(i.dtype, ("bool", "integral"))
    result_type(i, uint8) == int16, result_type(x, 1.0) == float32, iinfo(i).min, iinfo(uint8).max
    finfo(x).eps, finfo(float64).smallest_normal, finfo(x).max, finfo(x).min, finfo(x).bits
    clip(x), clip(x, 0, 1), clip(x, max=0.25), clip(i, min=1), where(x > 0, x, 0.5)
    take(v, k), take(x, k, axis=1), take_along_axis(x, astype(i, int64))
    matmul(x, x.mT), tensordot(x, x), tensordot(x, x, axes=((0,), (0,))), vecdot(x, x, axis=-2)
    concat([x, x]), concat((i, i), axis=None), stack([x, x], axis=-1), unstack(x, axis=1)
    expand_dims(x, axis=(0, -1)), squeeze(x[:1, :], axis=0), flip(x), flip(x, axis=1)
    moveaxis(x, 0, -1), permute_dims(x, axes=(1, 0)), matrix_transpose(x)
    repeat(x, 2), repeat(x, k, axis=1), tile(v, (2, 1)), roll(x, shift=1), roll(x, 1, axis=0)
    reshape(x, shape=(-1,)), reshape(x.T, (6,), copy=True), reshape(x, (3, 2), copy=False)
    nonzero(i), searchsorted(sort(v), v), searchsorted(v, 2.0, side="right", sorter=argsort(v))
    isin(i, k), isin(1, k), diff(x), diff(x, axis=0, n=2, prepend=x, append=x)
    sum(i), prod(i, axis=0, dtype=int16), sum(x, axis=(0, 1), dtype=float64), max(i)
    sum(x, axis=()), std(x, correction=1), var(x, axis=0, correction=0.5)
    e, pi, inf, nan != nan, newaxis
    linalg.cholesky(a, upper=True), linalg.det(a), linalg.inv(a), linalg.slogdet(a)
    linalg.eigvalsh(a), linalg.eigh(a).eigenvalues, linalg.solve(a, v[:2]), linalg.svdvals(x)
    linalg.cross(x, flip(x)), linalg.diagonal(x, offset=1), linalg.outer(v, v), linalg.trace(a)
    linalg.matrix_norm(x), linalg.vector_norm(x, axis=0, keepdims=True, ord=1), linalg.pinv(x)
    linalg.matrix_power(a, -2), linalg.matrix_rank(x, rtol=0.9), abs(linalg.qr(x).R)
    linalg.svd(x, full_matrices=False).S, linalg.vecdot(x, x), linalg.tensordot(x, x, axes=2)
    """.strip().split("\n    "),
]


@pytest.mark.parametrize("expression", CALLS)
def test_results_are_stricts(expression):
    assert_same(evaluated(ours, expression), evaluated(strict, expression))


ELEMENTWISE = [
    name
    for name in NAMES
    if getattr(getattr(strict, name), "__module__", "").endswith("_elementwise_functions")
]


@np.errstate(all="ignore")
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_results_are_stricts(name):
    count = sum(p[0] == "x" for p in inspect.signature(getattr(strict, name)).parameters)
    unary = ["x", "i + 1", "x > 0"]
    binary = ["x, v[:3]", "x, 2.0", "2, i + 1", "i, i + 1", "i, 2", "x > 0, True"]
    compared = 0
    for arguments in binary if count == 2 else unary:
        try:
            wanted = evaluated(strict, f"{name}({arguments})")
        except TypeError:  # The standard leaves this kind of dtype open.
            continue
        assert_same(evaluated(ours, f"{name}({arguments})"), wanted)
        compared += 1
    assert compared or name == "imag"  # That takes only complex numbers.


def test_inspection():
    info, theirs = ours.__array_namespace_info__(), strict.__array_namespace_info__()
    assert info.capabilities() == theirs.capabilities()
    assert info.devices() == (info.default_device(),) == (fg.zeros(1).device,)
    assert info.default_dtypes().keys() == theirs.default_dtypes().keys() - {"complex floating"}
    assert info.default_dtypes()["indexing"] == ours.argmax(fg.zeros(2)).dtype
    for kind in (None, "bool", "integral", "numeric", ("real floating", "unsigned integer")):
        assert info.dtypes(kind=kind) == {
            name: getattr(ours, name) for name in theirs.dtypes(kind=kind).keys() - COMPLEX
        }


def test_another_device_is_refused():
    x = fg.zeros(2)
    assert x.to_device(x.device) is x
    for call in (
        x.to_device,
        lambda to: ours.asarray(x, device=to),
        lambda to: ours.eye(2, device=to),
    ):
        with pytest.raises(ValueError, match="FASTGRAD_BACKEND"):
            call("tpu")


def test_copies_are_made_only_as_asked_and_keep_the_gradient():
    w = fg.ones((2, 3), requires_grad=True)
    assert ours.asarray(w) is ours.asarray(w, copy=False) is ours.from_dlpack(w) is w
    assert np.shares_memory(ours.asarray(w.data, copy=False), w)
    copies = ours.asarray(w, copy=True), ours.reshape(w, (2, 3), copy=True)
    assert not any(np.shares_memory(copy, w) for copy in copies)
    sum(copies).backward()
    assert_equal(w.grad, np.full((2, 3), 2))
    for call in (
        lambda: ours.asarray([1], copy=False),
        lambda: ours.asarray(w, dtype=ours.float32, copy=False),
        lambda: ours.asarray(w.data, dtype=ours.float32, copy=False),
        lambda: ours.reshape(w.T, (6,), copy=False),
    ):
        with pytest.raises(ValueError, match="copy=None"):
            call()


def test_isin_inverts():  # array-api-strict's ignores this option.
    assert_equal(ours.isin(fg.arange(3), 1, invert=True), [True, False, True])


def test_wider_bounds_do_not_widen_a_clip():
    assert ours.clip(fg.zeros(2, np.float32), fg.ones(2)).dtype == np.float32


def test_a_falling_sort_gives_equal_entries_their_own_places_gradient():
    w = fg.tensor([1.0, 5, 1], requires_grad=True)
    ours.sort(w, descending=True).backward([10, 20, 30])
    assert_equal(w.grad, [20, 10, 30])


def test_what_would_lose_a_gradient_or_a_mask_is_refused():
    with pytest.raises(TypeError, match="detach"):
        ours.unique_values(fg.ones(2, requires_grad=True))
    masked = fg.masked_nan([1.0, np.nan, 3])
    for call in (
        masked.__array_namespace__,
        lambda: ours.asarray(masked),
        lambda: ours.from_dlpack(masked.to_numpy_ma()),
    ):
        with pytest.raises(TypeError, match=r"get_data\(\)\[masked.get_mask\(\)\]"):
            call()
    assert_equal(ours.asarray(masked.get_data()[masked.get_mask()]), [1, 3])


def test_from_dlpack_takes_any_librarys_array():
    assert get(ours.from_dlpack(strict.arange(3))).tolist() == [0, 1, 2]


def test_a_running_sum_of_a_matrix_needs_its_axis():
    with pytest.raises(ValueError, match="axis="):
        np.cumulative_sum(fg.ones((2, 2)))
