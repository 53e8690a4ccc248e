"""What an array means beyond its values is honoured or refused."""

import functools
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr

import fastgrad as fg
from tests.ops.table import TABLE
from tests.support import assert_close, assert_equal, get, raises_by_next_download, run_python

HOLE = [1.0, None, 3.0]


def hiding_999(values):
    return np.ma.masked_equal([999 if x is None else x for x in values], 999)


def netcdf(values, folder):
    with warnings.catch_warnings(action="ignore"):  # About the NumPy that it was built with.
        import netCDF4

        file = netCDF4.Dataset(folder / "data.nc", "w", diskless=True)
        file.createDimension("time", len(values))
        variable = file.createVariable("x", "f8", "time", fill_value=-999)
        variable[:] = hiding_999(values)
    return variable


def dask(values, _):
    import dask.array

    return dask.array.from_array(hiding_999(values), chunks=500)


def polars(values, _):
    import polars

    return polars.Series(values)


def polars_table(values, _):
    return polars(values, _).to_frame()


class Column(np.ma.MaskedArray):
    pass


WITH_HOLES = {
    "netCDF": netcdf,
    "Dask": dask,
    "a list of them": lambda *given: [dask(*given)] * 2,
    "a subclass of numpy.ma": lambda values, _: hiding_999(values).view(Column),
    "Arrow": lambda values, _: pa.array(values),
    "Arrow in chunks": lambda values, _: pa.chunked_array([values[:1], values[1:]]),
    "an Arrow table": lambda values, _: pa.table({"a": values, "b": values}),
    "polars": polars,
    "a polars table": polars_table,
}


@pytest.mark.parametrize("make", WITH_HOLES.values(), ids=WITH_HOLES)
def test_what_is_missing_is_hidden(make, copies, tmp_path):
    data = make(HOLE * copies, tmp_path)
    assert fg.masked.mean(data) == fg.masked.mean(data, where=True) == 2
    assert fg.mean(data).item() == fg.tensor(data).mean().item() == fg.masked_nan(data).mean() == 2


def pint():
    import pint

    return pint.UnitRegistry().Quantity(np.array([2.0]), "km")


def marray():
    import marray

    return marray.masked_namespace(np).asarray([1.0, 999], mask=[False, True])


def masked_by_pytorch():
    with warnings.catch_warnings(action="ignore"):
        return torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


@pytest.mark.parametrize("make", [pint, marray, masked_by_pytorch, lambda: np.ones(2).view(Metres)])
def test_an_unknown_kind_of_array_is_refused_by_name(make):
    data = make()
    for call in (fg.tensor, fg.masked.mean, lambda x: fg.add(x, x), lambda x: fg.asarray([x])):
        with pytest.raises(TypeError, match=f"{type(data).__name__} has arithmetic of its own"):
            call(data)


def test_plain_arrays_of_other_libraries_give_their_values(tmp_path):
    import h5py

    np.save(tmp_path / "x.npy", values := np.arange(3.0))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=values)
        for data in (np.load(tmp_path / "x.npy", "r"), dataset, pd.Index(values), pa.array(values)):
            assert_equal(fg.ones(3) * data, values)
            assert fg.masked.sum(data) == 3


@pytest.mark.own_process
def test_jax_arrays_give_their_values():
    code = """
        import jax.numpy as jnp, fastgrad as fg
        for dtype in (jnp.float32, jnp.bfloat16):
            x = fg.tensor(jnp.arange(3, dtype=dtype))
            print(x.dtype, x.tolist())
    """
    assert run_python(code).splitlines() == ["float32 [0.0, 1.0, 2.0]"] * 2


def test_a_dataarray_is_never_lined_up_by_position(copies):
    weights = xr.DataArray(np.arange(2.0 * copies), dims="lat")
    grid = fg.ones((2 * copies,) * 2)
    for call in (
        lambda: grid * weights,
        lambda: np.add(grid, weights),
        lambda: fg.add(weights, weights.rename(lat="lon")),
        lambda: fg.average(grid, 0, weights),
        lambda: fg.masked.sum(grid.numpy(), where=weights > 0),
        lambda: fg.masked_nan(grid).keep(weights > 0),
        lambda: grid.fill(weights),
    ):
        with pytest.raises(TypeError, match="DataArray lines up by name"):
            call()
    assert_equal(grid * weights.max(), grid * (2 * copies - 1))


def takes_several_arrays(row):
    arrays = row.inputs(np.random.default_rng(0))
    is_the_function = row.ours is getattr(np, row.name, getattr(fg, row.name, None))
    return is_the_function and len(arrays) > 1 and all(array.ndim for array in arrays)


@pytest.mark.parametrize("row", [row for row in TABLE if takes_several_arrays(row)], ids=str)
def test_every_operation_refuses_a_dataarray_beside_a_tensor(rng, row):
    arrays = row.inputs(rng)
    for labelled in arrays:
        with pytest.raises(TypeError, match="by name"):
            getattr(fg, row.name)(
                *((xr.DataArray if x is labelled else fg.tensor)(x) for x in arrays)
            )


def test_two_dataarrays_are_lined_up_by_name():
    data = xr.DataArray([[1.0, 2], [3, 4]], {"lat": [0, 1]}, ("lat", "lon"))
    assert fg.masked.sum(data, where=data.lat > 0) == fg.masked.sum(data, where=data.T > 2) == 7
    assert fg.masked_tensor(data, data.lat > 0).sum().item() == 7
    with pytest.raises(ValueError, match="exact"):
        fg.masked.sum(data, where=(data.lat > 0)[::-1])


@pytest.mark.parametrize(
    "name", ["tensor", "exp", "std", "transpose", "sort", "diff", "round", "cumsum", "tril", "cov"]
)
def test_a_dataarray_by_itself_gives_its_values(name, rng):
    values = rng.normal(size=(3, 3))
    assert_equal(getattr(fg, name)(xr.DataArray(values)), getattr(fg, name)(values))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, scipy.sparse.csr_matrix])
def test_a_matrix_is_refused_where_it_means_another_product(kind):
    x, matrix = fg.tensor([[1.0, 2], [3, 4]]), kind(np.eye(2))
    with pytest.raises(TypeError, match=r"\* is the matrix product"):
        x * matrix
    assert_equal(x @ matrix, x)
    assert_equal(np.multiply(x, matrix).to_dense(), np.diag([1, 4]))


NULLABLE = [lambda values: pd.Series(pd.array(values)), pa.array, lambda x: polars(x, None)]


@pytest.mark.parametrize("column", NULLABLE, ids=["pandas", "Arrow", "polars"])
def test_a_missing_entry_of_a_mask_is_false(column, copies):
    data, mask = column([1, None, 3, 5] * copies), column([True, None, True, False] * copies)
    x = fg.tensor([1.0, 100, 3, 5] * copies)
    assert fg.masked.mean(data, where=mask) == 2
    for chosen in (x[mask], fg.masked_tensor(x, mask), fg.masked_nan(x).keep(mask)):
        assert chosen.mean().item() == 2
    assert fg.where(mask, x, 0).sum().item() == 4 * copies


@pytest.mark.parametrize("column", NULLABLE, ids=["pandas", "Arrow", "polars"])
def test_integers_beside_a_gap_stay_exact(column):
    data = column([2**53 + 1, None])
    assert fg.masked.sum(data) == fg.sum(data).item() == fg.tensor(data)[0].item() == 2**53 + 1
    assert fg.group_reduce([1, 2, 4], column([0, None, 0]), "sum").item() == 5


def test_a_pytorch_tensor_that_wants_a_gradient_is_refused_except_as_state():
    theirs, ours = torch.nn.Linear(2, 2), fg.nn.Linear(2, 2)
    hidden = theirs(torch.ones(1, 2))
    for call in (ours, fg.tensor, fg.masked.sum, lambda x: fg.tensor([x, x])):
        with pytest.raises(TypeError, match="requires grad"):
            call(hidden)
    with torch.no_grad():
        assert_equal(fg.asarray(hidden), hidden.numpy())
    ours.load_state_dict(dict(theirs.named_parameters()))
    fg.optim.SGD(theirs.parameters(), lr=1.0).step([np.ones((2, 2), "f"), None])
    assert_close(get(ours.weight) - 1, theirs.weight.detach().numpy(), 1e-6)


def test_bfloat16_is_widened(tmp_path):
    state, ours = torch.nn.Linear(2, 2).bfloat16().state_dict(), fg.nn.Linear(2, 2)
    ours.load_state_dict(state)
    fg.save(tmp_path / "state", state)
    for found in (ours.weight, fg.tensor(state["weight"]), fg.load(tmp_path / "state")["weight"]):
        assert found.dtype == np.float32
        assert_equal(found, state["weight"].float().numpy())


def test_the_advice_for_times_and_labels_is_right():
    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[D]")
    for data in (times, pd.DataFrame({"t": times})):
        with pytest.raises(TypeError, match=r'\(t - start\) / numpy.timedelta64\(1, "s"\)'):
            fg.tensor(data)
    assert fg.masked.mean((times - times[0]) / np.timedelta64(1, "s")) == 86400
    labels = np.array([7.5, np.nan, 7.5, 8])
    with raises_by_next_download(ValueError, r"fastgrad\.factorize"):
        fg.group_reduce([1, 2, 4, 8], labels, "sum")
    assert_equal(fg.group_reduce([1, 2, 4, 8], fg.factorize(labels)[0], "sum").filled(0), [5, 8])


@pytest.mark.parametrize("column", NULLABLE, ids=["pandas", "Arrow", "polars"])
def test_a_gap_is_never_true_or_an_integer(column):
    truths, labels = column([False, None]), column([1, None])
    assert not fg.any(truths).item()
    assert str(fg.tensor(labels, int)) == "[ 1 --]"
    assert fg.nn.functional.cross_entropy(fg.ones((2, 3)), labels).item() == pytest.approx(
        np.log(3)
    )


def test_gaps_inside_other_arrays():
    import dask.array
    import polars

    nested = polars.Series([[2**60 + 1, None], None], dtype=polars.Array(polars.Int64, 2))
    assert fg.tensor(nested).filled(0).tolist() == [[2**60 + 1, 0], [0, 0]]
    index = dask.array.from_array(np.ma.array([True, True, False], mask=[False, True, False]))
    assert_equal(fg.arange(3)[index], [0])


def test_pandas_objects_in_different_orders_are_refused():
    F = fg.nn.functional
    series = pd.Series([1.0, 2.0], ["a", "b"])
    with pytest.raises(ValueError, match="different orders"):
        fg.add(series, series[::-1])
    with pytest.raises(ValueError, match="different orders"):
        fg.masked.sum(series, where=series[::-1] > 1)
    table = pd.DataFrame(np.eye(2), series.index, ["x", "y"])
    for pair in (
        *(functools.partial(f, table) for f in (fg.linalg.lstsq, fg.linalg.solve)),
        *(functools.partial(f, series) for f in (fg.trapezoid, lambda x, y: fg.polyfit(x, y, 1))),
        lambda y: fg.linalg.solve_triangular(table, y),
        lambda y: fg.average(table, 0, y),
        lambda y: fg.bincount(series.astype(int), y),
        lambda y: fg.interp(1.5, series, y),
        *(functools.partial(f, series) for f in (F.mse_loss, F.binary_cross_entropy_with_logits)),
        *(functools.partial(f, series) for f in (fg.clip, fg.broadcast_arrays, fg.intersect_masks)),
        *(functools.partial(f, table.T) for f in (fg.matmul, fg.dot)),
        lambda y: F.cross_entropy(table, y.astype(int) - 1),
        lambda y: F.cross_entropy(table.T, [0, 1], y),
        lambda y: fg.linalg.multi_dot([table, table.T, y]),
        lambda y: fg.where(series > 1, y, 0),
        lambda y: fg.select([series > 1], [y]),
        lambda y: fg.compress(y > 1, table, 0),
        lambda y: fg.compress(y > 1, table.T, 1),
    ):
        pair(series)
        with pytest.raises(ValueError, match="different orders"):
            pair(series[::-1])
    assert_equal(fg.add(series, series[::-1].reindex(series.index)), [2, 4])
    assert_equal(fg.matmul(table.T, series[::-1].reindex(table.T.columns)), table.T @ series[::-1])


def test_labels_that_partly_overlap_are_refused_unless_they_are_in_the_same_places():
    series = pd.Series([1, 2, 4], list("abc"))
    with pytest.raises(ValueError, match="different orders"):
        fg.add(series, series.set_axis(list("cbd")))
    for labels in (list("abd"), list("xyz"), pd.MultiIndex.from_product([[0], [0, 1, 2]])):
        assert_equal(fg.add(series.set_axis(labels), series), [2, 4, 8])


def test_the_advice_for_objects_and_named_axes_is_right():
    series = pd.Series([1, 2, None], dtype=object)
    with pytest.raises(TypeError, match=r"This Series holds object.*astype\(float\)"):
        fg.masked.mean(series)
    assert fg.masked.mean(series.astype(float)) == 1.5
    cube = xr.DataArray(np.ones((2, 3)), dims=("a", "b"))
    with pytest.raises(TypeError, match=r"get_axis_num\('a'\)"):
        fg.masked.sum(cube, dim="a")
    assert_equal(fg.masked.sum(cube, dim=cube.get_axis_num("a")), [2, 2, 2])


@pytest.mark.parametrize("name", ["gelu", "elu", "softplus", "relu"])
def test_an_activation_takes_a_dataarray(name):
    function = getattr(fg.nn.functional, name)
    assert_equal(function(xr.DataArray([1.0, -1.0])), function([1.0, -1.0]))


def test_another_librarys_float_is_refused_by_name():
    import jax.numpy as jnp

    with pytest.raises(TypeError, match="no dtype float8_e5m2"):
        fg.asarray(np.ones(2, jnp.float8_e5m2))
