"""Order statistics: by selection, or by a sort where that has more to do in parallel."""

from ..interface import Array, Columns, Hidden, device_of
from ..reference import ranks as by_sorting
from . import grids, loader, plans

_LONGEST = 1 << 14  # Entries in an average segment. One warp reads them all, up to eight times.
_MOST_RANKS = 16


def order_statistics(columns: Columns, offsets: Array | None, ranks: Array, out: Array) -> None:
    values, mask = columns
    with device_of(out):
        if values.size > _LONGEST * out.shape[1] or len(out) > _MOST_RANKS or len(values) >> 32:
            by_sorting.order_statistics(columns, offsets, ranks, out)
            return
        strides = [stride // values.itemsize for stride in values.strides]
        strides += strides if isinstance(mask, Hidden) else mask.strides
        layout = plans.struct(*values.shape, *strides, out.shape[1], out.size)
        types = loader.c_type(values), loader.c_type(out), loader.C_TYPES[f"u{out.itemsize}"]
        grid = (grids.ceil_divide(out.size * grids.WARP, grids.BLOCK),)
        arguments = values.data, plans.pointer(mask), layout, offsets, ranks, out
        loader.launch("ranks.cu", f"order_statistics<{', '.join(types)}>", grid, *arguments)
