"""Kernels behind the layers of a network.

Every array is C-contiguous, and the floats of one call are all float32 or all float64.
"""

from typing import NamedTuple, Protocol

from .arrays import Array


class Patches(NamedTuple):
    """An im2col matrix, never formed: entry (m, k) is `values[rows[m] + terms[k]]`.

    Both lists are int64. If `depthwise`, column n of a product uses `rows[m] + terms[k] + n`.
    `rows` is made of runs of `runs[0]` consecutive numbers, and `terms` of `runs[1]`.
    """

    values: Array
    rows: Array
    terms: Array
    depthwise: bool
    runs: tuple[int, int] = 1, 1

    def transposed(self) -> "Patches":
        return Patches(self.values, self.terms, self.rows, self.depthwise, self.runs[::-1])


class Norm(NamedTuple):
    """Group normalization's settings. Each group gets `scale = 1 / sqrt(variance + epsilon)`.

    Unless `centred`, as in RMS norm, a group's mean and that of its gradient are taken to be 0.
    """

    groups: int
    epsilon: float
    centred: bool


class LayerKernels(Protocol):
    """The window kernels know nothing of strides or padding: a table lists each window's pixels.

    `images` has shape (B, pixels, channels) and `out` (B, rows, width), with a row for each window.
    The int32 `table` has shape (rows, taps), and holds pixel numbers; -1 stands for padding.
    """

    def window_sum(self, images: Array, table: Array, winners: Array | None, out: Array) -> None:
        """Write the sum of each row's pixels. If `width > channels`, read on into later pixels.

        For max pooling's gradient, int32 `winners` has the shape of `images`, and an entry is added
        only to the row whose number it has there.
        """

    def window_max(self, images: Array, table: Array, winners: Array, out: Array) -> None:
        """Write each row's maximum to `out`, and the pixel that has it to the int32 `winners`.

        That is the first of equals, or the last NaN. A row with no pixels gets -inf and -1.
        """

    def convolve(
        self, patches: Patches, dense: Array, bias: Array | None, length: int, out: Array
    ) -> None:
        """`out[i] = patches[:, k] @ dense[k] + bias`, where `k` is the i-th run of `length`."""

    def convolve_vectors(self, a: Array, v: Array, first: int, out: Array) -> None:
        """`out[:] = numpy.convolve(a, v)[first : first + len(out)]`, by direct summation."""

    def standardize(self, norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
        """Write `y * weight + bias`, where `y = (x - mean) * scale`.

        `x` has shape (B, pixels, channels), and `weight` and `bias` have shape (channels,). `y` is
        right to a few roundings for any finite float32, however far a group lies from zero.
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
