"""What every rank runs for `test_together.py`. Each compares the job with one process's work."""

import copy
import functools
import itertools
import pickle
import warnings

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.distributed import DataParallel, reduce
from fastgrad.distributed.ranks import ranks_of
from fastgrad.privacy import PrivateOptimizer
from tests.support import (
    assert_close,
    assert_equal,
    get,
    in_layout,
    start_backend,
    values_and_mask,
)

SCENARIOS = []
X, Y = np.split(np.random.default_rng(0).normal(size=(12, 5)), [4], axis=1)


def scenario(function):
    SCENARIOS.append(function)
    return function


def splits(comm, rows):
    """Yield this rank's part of the rows: of unequal parts, and of parts that may be empty."""
    for cuts in [(1, 5), (0, 3), (len(rows), len(rows))]:
        yield np.split(rows, cuts[: comm.size - 1])[comm.rank]


def parameters(seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    shapes = (4, 3), (3, 1), ()
    return [fg.tensor(rng.normal(size=s).astype(dtype), requires_grad=True) for s in shapes]


def losses(params, rows):
    u, v, b = params
    return ((fg.tanh(X[rows].astype(u.dtype) @ u) @ v + b - Y[rows]) ** 2).sum(1)


def assert_same(comm, params, expected, tolerance=1e-12):
    """Ranks agree with one process to rounding, and with each other to the bit."""
    for param, other in zip(params, expected, strict=True):
        assert_close(param._array, other._array, tolerance, tolerance)
        assert_equal(param._array, comm.bcast(get(param._array)))


@scenario
def unequal_and_empty_shards_follow_one_process(comm):
    for kind, dtype in [(fg.optim.Adam, np.float64), (fg.optim.WNGrad, np.float32)]:
        ours, alone = parameters(comm.rank, dtype), parameters(0, dtype)
        parallel, single = (kind(p, lr=0.1, max_grad_norm=2.0) for p in (ours, alone))
        parallel = DataParallel(parallel)
        for rows in splits(comm, np.arange(12)):
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                losses(ours, rows).mean().backward()
            parallel.step(samples=len(rows))
            losses(alone, np.arange(12)).mean().backward()
            single.step()
            for optimizer in (parallel, single):
                optimizer.zero_grad()
                optimizer.lr *= 0.9
        assert_same(comm, ours, alone, 100 * np.finfo(dtype).eps)


@scenario
def equal_shards_need_no_sizes_and_plain_arrays_serve(comm):
    params = [np.full(3, 5.0 + comm.rank, np.float16), np.zeros((2, 2)).T, np.zeros(1), np.zeros(1)]
    parallel = DataParallel(fg.optim.SGD(params, lr=1.0), comm)
    only_last = np.full(1, 6.0) if comm.rank == comm.size - 1 else None
    parallel.step(
        [np.full(3, comm.rank), np.ma.array(np.ones((2, 2)), mask=np.eye(2)), only_last, None]
    )
    expected = [np.full(3, 5 - (comm.size - 1) / 2), np.eye(2) - 1, [-6 / comm.size], [0]]
    for param, wanted in zip(params, expected, strict=True):
        assert_close(param, np.array(wanted))
    parallel.step([np.full(p.shape, np.nan) for p in params], samples=0)
    assert_close(params[0], expected[0])


@scenario
def row_sparse_gradients_stay_lazy_and_sparse_parameters_train(comm):
    ids = np.array([0, 2, 2, 5, 0, 2, 7, 5])

    def gradients(rows, pattern):
        table = np.zeros((9, 4))
        np.add.at(table, ids[rows], X[rows] / max(len(rows), 1))
        mixed = in_layout("sparse_coo" if len(rows) in (1, 3) else "strided", table)
        return [in_layout("sparse_coo", table), mixed, fg.tensor(table).sparse_mask(pattern)]

    ours, alone = (
        [
            fg.ones((9, 4)),
            fg.ones((9, 4)),
            in_layout("sparse_csr", np.eye(9, 4), requires_grad=True),
        ]
        for _ in range(2)
    )
    parallel, single = (fg.optim.AdamW(p, lr=0.1, weight_decay=0.5) for p in (ours, alone))
    parallel = DataParallel(parallel)
    for rows in splits(comm, np.arange(8)):
        parallel.step(gradients(rows, ours[2].detach()), samples=len(rows))
        single.step(gradients(np.arange(8), alone[2].detach()))
    assert_same(comm, ours, alone)
    assert (get(ours[0])[1] == 1).all()


@scenario
def all_take_the_state_of_rank_0(comm):
    params = parameters(comm.rank)
    optimizer = fg.optim.Adam(params, lr=0.1 * (comm.rank + 1))
    optimizer.step([np.full(p.shape, comm.rank + 1.0) for p in params])
    own, stale = optimizer.state_dict(), losses(params, [0]).sum()
    parallel = DataParallel(optimizer)
    np.testing.assert_equal(parallel.state_dict(), comm.bcast(own))
    if comm.rank:
        with pytest.raises(RuntimeError, match="overwritten"):
            stale.backward()
    parallel.step([np.ones(p.shape) for p in params])
    parallel.load_state_dict(None if comm.rank else own)
    np.testing.assert_equal(parallel.state_dict(), comm.bcast(own))
    assert copy.deepcopy(parallel).lr == 0.1
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(parallel)


def private_run(params, steps, **settings):
    private = PrivateOptimizer(fg.optim.SGD(params, lr=0.3), 0.5, 3.0, 2, 12, **settings)
    batches = []
    for rows in private.batches(steps / 6):
        private.step(functools.partial(losses, params), rows)
        batches.append(rows.tolist())
    return private, batches


@scenario
def a_private_run_is_that_of_one_process(comm):
    ours, alone = parameters(comm.rank), parameters()
    private, shards = private_run(ours, 24, seed=1 + comm.rank, comm=comm)
    single, batches = private_run(alone, 24, seed=1)
    assert [
        [*itertools.chain(*parts)] for parts in zip(*comm.allgather(shards), strict=True)
    ] == batches
    assert {0, 1, 2, 3} <= set(map(len, batches))
    assert_same(comm, ours, alone)
    assert private.state_dict()["history"] == single.state_dict()["history"]
    if comm.rank == 1:  # It needs no other rank.
        assert private.epsilon(1e-5) == single.epsilon(1e-5)


@scenario
def with_no_seed_there_is_one_draw_and_noise_is_added_once(comm):
    w = fg.zeros(40_000, requires_grad=True)
    private = PrivateOptimizer(fg.optim.SGD([w], lr=1.0), 2.0, 1000.0, 4000, 8000, comm=comm)
    shards = comm.allgather(next(private.batches()))
    assert (np.diff(np.concatenate(shards)) > 0).all()
    assert abs(sum(map(len, shards)) - 4000) < 400
    assert np.ptp(list(map(len, shards))) <= 1
    private.step(fg.zeros, [])
    assert get(w._array).std() == pytest.approx(0.5, rel=0.03)
    assert_same(comm, [w], [w])


@scenario
def one_rank_s_lapse_voids_epsilon_on_all(comm):
    params = parameters()
    private = PrivateOptimizer(fg.optim.SGD(params, lr=0.3), 0.5, 3.0, 12, 12, comm=comm)
    rows = next(private.batches())
    private.step(functools.partial(losses, params), rows[comm.rank == 1 :])
    with pytest.raises(RuntimeError, match="one loss for each row"):
        private.epsilon(1e-5)


@scenario
def a_freed_communicator_frees_ours(comm):
    for _ in range(2100):  # MPICH has room for 2,048.
        own = comm.Dup()
        ranks = ranks_of(own)
        own.Free()
    with pytest.raises(RuntimeError, match="has been freed"), ranks.together("step"):
        pass


@scenario
def deviations_have_the_whole_range(comm):
    part = fg.tensor([1e200, -1e200])
    assert fg.distributed.reduce(part, "std", comm=comm).item() == pytest.approx(1e200)


@scenario
def reductions_equal_those_of_the_joined_rows(comm):
    rng = np.random.default_rng(0)
    values, valid = rng.normal(size=(9, 6)), rng.random((9, 6)) < 0.6
    valid[:, 0], valid[:, 1], valid[4, 2] = False, np.arange(9) == 7, True
    values[~valid], values[4, 2], values[:, 3] = np.nan, np.nan, values[:, 3] + 1e6
    cases = itertools.cycle([("strided", 0), ("sparse_csr", 0), ("strided", None), ("strided", -1)])
    for op in ("sum", "mean", "var", "std", "min", "max", "count"):
        options = {"ddof": 1} if op == "std" else {}
        for rows, (layout, axis) in zip(splits(comm, np.arange(9)), cases, strict=False):
            whole, shard = (
                in_layout(layout, values[part].astype(np.float32), valid[part])
                for part in (slice(None), rows)
            )
            if axis is None:
                whole, shard = whole[:, 3:], shard[:, 3:]
            elif axis:
                whole, shard = whole.T, shard.T
            result, expected = (
                reduce(shard, op, axis, **options),
                getattr(fg, op)(whole, axis, **options),
            )
            assert (type(result), result.dtype) == (type(expected.to_dense()), expected.dtype)
            for ours, theirs in zip(*map(values_and_mask, (result, expected)), strict=True):
                assert_close(ours, theirs, 1e-6)


@scenario
def reductions_take_arrays_and_keep_integers_exact(comm):
    big = np.array([[2**60 + comm.rank]])
    assert reduce(big, "sum").item() == sum(2**60 + rank for rank in range(comm.size))
    assert reduce(big, "max", comm=comm).item() == 2**60 + comm.size - 1
    assert reduce(np.ma.array([comm.rank, 99], mask=[0, 1]), "mean").item() == (comm.size - 1) / 2
    assert reduce(np.array([np.inf, 1.0][: 2 * comm.rank]), "mean").item() == np.inf
    assert not reduce(np.zeros(0), "min").get_mask()


@scenario
def a_part_of_the_world_works_on_its_own(comm):
    part = comm.Split(comm.rank == 1)
    assert reduce([1.0], "count", comm=part).item() == (1 if comm.rank == 1 else comm.size - 1)
    part.Free()


@scenario
def a_refusal_on_one_rank_is_raised_on_all_and_changes_nothing(comm):
    w, odd = np.zeros(2), comm.rank == 1
    parallel = DataParallel(fg.optim.SGD([w], lr=1.0))
    private = functools.partial(PrivateOptimizer, fg.optim.SGD(parameters(), lr=1.0), comm=comm)
    for call, error, message in [
        (lambda: parallel.step([np.ones(2 + odd)]), ValueError, "grad must have shape"),
        (lambda: parallel.step([w] * (1 + odd)), ValueError, "a list of 1"),
        (lambda: parallel.step([w + 1], samples=1 - 2 * odd), ValueError, "samples must be"),
        (lambda: reduce(w, "median" if odd else "sum"), ValueError, "op must be"),
        (lambda: reduce(w, "sum", ddof=odd), ValueError, "ddof is for"),
        (lambda: reduce(fg.tensor(w, requires_grad=odd), "sum"), TypeError, "detach"),
        (lambda: private(1.0 - odd, 1.0, 2, 12), ValueError, "max_norm must be"),
        (
            lambda: private(1.0, 1.0, 2, 12).step(lambda _: fg.zeros(2), [0] * odd),
            ValueError,
            "shape",
        ),
    ]:
        with pytest.raises(error if odd else RuntimeError, match=message):
            call()
    for call, term in [
        (lambda: DataParallel(fg.optim.SGD([np.zeros(2 + odd)], lr=1.0)), "parameters"),
        (lambda: parallel.step([w + 1], samples=3 if odd else None), "giving_samples"),
        (lambda: reduce(w, "sum") if odd else parallel.step([w + 1]), "call"),
        (lambda: reduce(w, "min" if odd else "max"), "op"),
        (lambda: reduce(np.ones((2, 2 + odd)), "sum"), "result_shape"),
        (lambda: next(private(1.0, 1.0, 2, 12 + odd).batches()), "dataset_size"),
        (lambda: private(1.0 + odd, 1.0, 2, 12).step(fg.zeros, []), "max_norm"),
        (lambda: setattr(parallel, "lr", 1.0 + odd) or parallel.step([w + 1]), "options"),
    ]:
        with pytest.raises(ValueError, match=f"must agree on {term}"):
            call()
    assert not w.any()
    with pytest.raises(TypeError, match="give PrivateOptimizer a comm"):
        PrivateOptimizer(parallel, 1.0, 1.0, 2, 12)
    with pytest.raises(TypeError, match="Intracomm"):
        reduce(w, "sum", comm="world")


@scenario
def what_cannot_be_sent_is_raised_on_all(comm):
    parallel = DataParallel(fg.optim.SGD([np.zeros(2)], lr=1.0))
    with pytest.raises(RuntimeError if comm.rank else TypeError, match="cannot pickle"):
        parallel.load_state_dict({"state": (x for x in ())})
    assert reduce(np.ones(1), "sum").item() == comm.size


@scenario
def a_variance_of_nothing_is_hidden_whatever_ddof(comm):
    assert reduce(np.ones(0), "var", ddof=-1).filled(7).item() == 7


if __name__ == "__main__":
    from mpi4py import MPI

    start_backend()
    warnings.simplefilter("error")
    for run in SCENARIOS:
        run(MPI.COMM_WORLD)
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 0:
            print("passed:", run.__name__, flush=True)
