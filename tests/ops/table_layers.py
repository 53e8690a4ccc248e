"""The table's rows for `nn.functional`, as (name, call, shapes). PyTorch is their reference."""

import numpy as np
import torch

import fastgrad as fg
from fastgrad.nn import functional

IMAGES, ROWS = (3, 2, 3, 4), (3, 4)
IDS = np.array([[0, 2], [2, 2], [1, 0]])
LABELS = np.array([3, 0, 1])


def _row(name, *shapes, label="", before=(), after=(), **options):
    """The call takes constants `before` its differentiable inputs, and `after` the first."""

    def call(module, convert, first, *others):
        def constant(value):
            return convert(value) if isinstance(value, np.ndarray) else value

        arguments = *map(constant, before), first, *map(constant, after), *others
        return getattr(module, name)(*arguments, **{k: constant(v) for k, v in options.items()})

    def ours(*tensors):
        return call(functional, np.asarray, *tensors)

    def reference(*arrays):
        wide = (torch.tensor(array, dtype=torch.float64) for array in arrays)
        return call(torch.nn.functional, torch.tensor, *wide).numpy()

    return f"{name}: {label}" if label else name, ours, reference, shapes


def _dropout(x):
    fg.manual_seed(0)
    return functional.dropout(x, 0.25)


def _dropout_reference(x):
    return x * _dropout(np.ones(x.shape)).numpy()


ACTIVATIONS = [
    *(_row(name, ROWS) for name in ("leaky_relu", "elu", "gelu", "silu", "softplus")),
    _row("gelu", ROWS, label="tanh", approximate="tanh"),
    _row("binary_cross_entropy_with_logits", ROWS, ROWS, reduction="none"),
    _row("mse_loss", ROWS, ROWS, reduction="none"),
    ("dropout", _dropout, _dropout_reference, (ROWS,)),
]

OTHERS = [
    _row("conv1d", (3, 4, 5), (4, 2, 2), (4,), stride=2, groups=2),
    _row("conv1d", (2, 5), (3, 2, 2), label="no batch", dilation=2),
    _row("conv2d", IMAGES, (2, 2, 3, 1), (2,), padding="same"),
    _row("conv2d", IMAGES, (8, 2, 3, 3), label="few windows"),
    _row("conv3d", (3, 1, 2, 2, 3), (2, 1, 1, 2, 2), padding=(0, 1, 0)),
    _row("max_pool2d", IMAGES, kernel_size=2, stride=1),
    _row("max_pool2d", (3, 2, 2, 4), label="separate windows", kernel_size=2),
    _row("avg_pool2d", IMAGES, kernel_size=2, padding=1),
    _row("linear", ROWS, (4,), label="vector"),
    _row("embedding", (4, 2), before=[IDS]),
    _row("layer_norm", (3, 3, 4), (4,), (4,), after=[(4,)]),
    _row("rms_norm", ROWS, (4,), after=[(4,)], eps=0.1),
    _row("normalize", ROWS),
    _row("normalize", (3, 2, 4), label="1-norm over two axes", p=1, dim=(1, 2)),
    _row("group_norm", (3, 4, 3), (4,), (4,), after=[2]),
    _row("instance_norm", (3, 2, 4), (2,), (2,), after=[None, None]),
    _row("scaled_dot_product_attention", (3, 2, 4), (3, 3, 4), (3, 3, 2)),
    _row("scaled_dot_product_attention", *[(3, 3, 2)] * 3, label="causal", is_causal=True),
    _row("cross_entropy", ROWS, label="ignored", after=[LABELS], ignore_index=0, reduction="none"),
    _row("cross_entropy", ROWS, label="smoothed", after=[LABELS], label_smoothing=0.1),
    _row("cross_entropy", ROWS, ROWS, label="probabilities", reduction="none"),
]
