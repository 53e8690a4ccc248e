"""Kernels behind the layers of a network.

Every array is C-contiguous, and the floats of one call are all float32 or all float64.
"""

from typing import NamedTuple, Protocol

from .arrays import Array


class Patches(NamedTuple):
    """The matrix whose entry (m, k) is `values[rows[m] + terms[k]]`. Both lists are int64.

    If `depthwise`, column n of a product reads the value n places further on.
    """

    values: Array
    rows: Array
    terms: Array
    depthwise: bool


class Norm(NamedTuple):
    """A sample's channels are cut into `groups`, each with `scale = 1 / sqrt(variance + epsilon)`.

    Unless `centred`, its mean and that of its gradient are taken to be 0.
    """

    groups: int
    epsilon: float
    centred: bool


class LayerKernels(Protocol):
    """Convolutions and pools reach their kernels as a table, and so have no geometry here.

    `images` has shape (B, pixels, channels) and `out` (B, rows, width). The int32 `table` has shape
    (rows, taps), and lists the pixels that each row reads; -1 stands for none.
    """

    def window_sum(self, images: Array, table: Array, winners: Array | None, out: Array) -> None:
        """Write the sum of each row's pixels. A width beyond the channels reads the next ones too.

        With int32 `winners`, of the shape of `images`, an entry counts only for the row it names.
        """

    def window_max(self, images: Array, table: Array, winners: Array, out: Array) -> None:
        """Write the largest of each row's pixels, and its number to the int32 `winners`.

        That is the first of equals, or the last NaN. A row with no pixels gets -inf and -1.
        """

    def convolve(
        self, patches: Patches, dense: Array, bias: Array | None, length: int, out: Array
    ) -> None:
        """Write `patches @ dense + bias` to `out[i]`, summed over the i-th `length` terms alone."""

    def convolve_vectors(self, a: Array, v: Array, first: int, out: Array) -> None:
        """Write the full convolution of two vectors, from its output `first` on, term by term."""

    def standardize(self, norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
        """Write `y * weight + bias`, where `y = (x - mean) * scale`. It computes in float64.

        `x` has shape (B, pixels, channels), and `weight` and `bias` have shape (channels,).
        """

    def standardize_gradient(
        self, norm: Norm, x: Array, weight: Array, grad: Array, length: int, sums: Array, out: Array
    ) -> None:
        """Write `scale * (g - mean(g) - y * mean(g * y))`, where `g = grad * weight`.

        `sums` holds zeros of shape (2, pieces, channels). It gets the sums of `grad * y` and of
        `grad` over each piece of `length` samples.
        """

    def dropout(self, x: Array, key: int, threshold: int, scale: float, out: Array) -> None:
        """Write `x * scale` where an entry's draw is at least `threshold`, and else 0.

        The draw of entry i of flat `x` is output i of SplitMix64 seeded with `key`.
        """


SPLITMIX_STEP = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""Each round is `z = (z ^ z >> shift) * factor`."""
