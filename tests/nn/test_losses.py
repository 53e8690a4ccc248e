import numpy as np
import pytest

import fastgrad as fg
from fastgrad.nn import functional
from tests.nn.twins import assert_function_agrees
from tests.support import assert_close, assert_equal, raises_by_next_download, values_and_mask

reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
weighted = pytest.mark.parametrize("weight", [None, np.arange(1.0, 5)], ids=["even", "weighted"])
smoothed = pytest.mark.parametrize("smoothing", [0, 0.2])


@reductions
@weighted
@smoothed
@pytest.mark.parametrize("shape", [(4,), (6, 4), (3, 4, 2, 2)], ids=str)
@pytest.mark.parametrize("target", ["labels", "ignored", "probabilities"])
def test_cross_entropy_agrees_with_pytorch(rng, reduction, weight, smoothing, shape, target):
    options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
    rows = shape[:1] + shape[2:] if len(shape) > 1 else ()
    labels = np.arange(np.prod(rows, dtype=int)).reshape(rows) % 4
    options |= {"ignore_index": 1} if target == "ignored" else {}
    target = rng.random(shape) if target == "probabilities" else np.asarray(labels)
    assert_function_agrees("cross_entropy", rng.normal(size=shape), target, **options)


@reductions
@weighted
def test_the_other_losses_agree_with_pytorch(rng, reduction, weight):
    x, y = rng.normal(size=(3, 4)) * [1, 1, 30, 1000], rng.random((3, 4))
    for positive in (None, rng.random(4) * 3):
        options = {"weight": weight, "pos_weight": positive, "reduction": reduction}
        assert_function_agrees("binary_cross_entropy_with_logits", x, y, **options)
    whole = None if weight is None else np.tile(weight, (3, 1))
    assert_function_agrees("mse_loss", x, y, reduction=reduction, weight=whole)


def test_float32_stays_with_integer_targets_and_ignored_rows():
    x = fg.zeros((2, 3), np.float32)
    assert functional.mse_loss(x, np.ones((2, 3), int)).dtype == np.float32
    assert functional.binary_cross_entropy_with_logits(x, x == 0).dtype == np.float32
    assert functional.cross_entropy(x, [0, -100], [1, 2, 3]).dtype == np.float32


def test_cross_entropy_takes_huge_and_impossible_logits():
    logits = fg.tensor([[1e30, 0, -np.inf], [1e30, 1e30, 0]], np.float32, requires_grad=True)
    losses = functional.cross_entropy(logits, [1, 0], reduction="none")
    losses.backward()
    assert_close(losses, [1e30, np.log(2)], 1e-6)
    assert_equal(logits.grad, [[1, -1, 0], [-0.5, 0.5, 0]])


def test_an_ignored_row_may_hold_anything():
    logits = fg.tensor([[0, 0], [np.nan, np.inf]], requires_grad=True)
    loss = functional.cross_entropy(logits, [0, -100])
    loss.backward()
    assert_close(loss, np.log(2))
    assert_equal(logits.grad, [[-0.5, 0.5], [0, 0]])


def test_labels_may_change_after_the_call():
    logits, labels = fg.zeros((1, 2), requires_grad=True), fg.tensor([0])
    loss = functional.cross_entropy(logits, labels)
    labels[0] = 1
    loss.backward()
    assert_equal(logits.grad, [[-0.5, 0.5]])


def hide(values, valid):
    """Return a masked tensor with poison where it is hidden, and the leaf behind it."""
    valid, floating = np.broadcast_to(valid, values.shape), values.dtype.kind == "f"
    leaf = fg.tensor(np.where(valid, values, np.nan if floating else 99), requires_grad=floating)
    return fg.as_masked_tensor(leaf, valid), leaf


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@weighted
@pytest.mark.parametrize("masked", ["input", "target", "both"])
@pytest.mark.parametrize(
    ("name", "soft", "options"),
    [
        ("cross_entropy", False, {}),
        ("cross_entropy", False, {"label_smoothing": 0.2, "ignore_index": 0}),
        ("cross_entropy", True, {"label_smoothing": 0.2}),
        ("binary_cross_entropy_with_logits", True, {"pos_weight": 2.0}),
        ("mse_loss", True, {}),
    ],
)
def test_hidden_rows_count_as_absent(rng, reduction, weight, masked, name, soft, options):
    x, y = rng.normal(size=(6, 4)), rng.random((6, 4)) if soft else np.arange(6) % 4
    known = np.arange(6) != (-1 if masked == "target" else 1)
    labelled = np.arange(6) != (-1 if masked == "input" else 3)
    (input, leaf), (target, _) = (
        hide(x, known[:, None]),
        hide(y, labelled[:, None] if soft else labelled),
    )
    rows = known & labelled
    short = fg.tensor(x[rows], requires_grad=True)

    def loss(input, target):
        result = getattr(functional, name)(
            input, target, weight=weight, reduction=reduction, **options
        )
        result.backward()
        return result.item()

    actual = loss(leaf if masked == "target" else input, y if masked == "input" else target)
    assert_close(actual, loss(short, y[rows]))
    assert_close(leaf.gradient()[rows], short.grad)
    assert not leaf.gradient()[~rows].any()


@smoothed
def test_a_hidden_logit_rules_its_class_out(rng, smoothing):
    x, options = rng.normal(size=(3, 3)), {"reduction": "none", "label_smoothing": smoothing}
    losses = functional.cross_entropy(hide(x, [True, True, False])[0], [0, 1, 2], **options)
    values, valid = values_and_mask(losses)
    assert_equal(valid, [True, True, False])
    assert_close(values[:2], functional.cross_entropy(x[:2, :2], [0, 1], **options))


@pytest.mark.parametrize("convert", [np.array, fg.tensor])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_raises(convert, label):
    with raises_by_next_download(IndexError, "among 3 classes"):
        functional.cross_entropy(fg.zeros((2, 3)), convert([0, label]))


def test_mse_loss_warns_when_it_broadcasts():
    with pytest.warns(UserWarning, match=r"\(3, 1\)"):
        assert_equal(functional.mse_loss(np.ones((3, 1)), np.zeros(3)), 1)


X = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: functional.cross_entropy(X, [0.0, 1.0]), TypeError, "integer"),
        (lambda: functional.cross_entropy(X, [0]), ValueError, r"shape \(2,\)"),
        (lambda: functional.cross_entropy(X[:, :0], [0, 0]), ValueError, "classes"),
        (lambda: functional.cross_entropy(X, [0, 1], reduction="all"), ValueError, "mean"),
        (lambda: functional.cross_entropy(X, [0, 1], [1.0]), ValueError, "weight"),
        (lambda: functional.cross_entropy(X, [0, 1], label_smoothing=2), ValueError, "between"),
        (lambda: functional.cross_entropy(X, X, ignore_index=0), ValueError, "ignore_index"),
        (lambda: functional.cross_entropy(X, [0, 1], reduce=False), TypeError, "reduce"),
        (lambda: functional.binary_cross_entropy_with_logits(X, X[0]), ValueError, "shape"),
        (lambda: functional.mse_loss(X, X, weight=[1, 2]), ValueError, "weight"),
    ],
)
def test_bad_input(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()
