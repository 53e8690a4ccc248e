"""The GPU benchmark runs and checks its results. At this size its times mean nothing."""

import pytest
import torch

from benchmarks.cuda import table

from .launches import on_cuda

pytestmark = on_cuda

SHRINK = 100


def test_the_table_has_a_row_for_each_workload(capsys):
    table.main(SHRINK, rounds=1)
    lines = capsys.readouterr().out.splitlines()
    header, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
    layouts = ["40 x 40, axis 1", "40 x 41, axis 0", "100 x 8, axis 1", "100 x 8, axis 0"]
    statistics = "sum", "mean", "var", "max", "softmax"
    on_csr = "row sum", "row max", "row softmax", "column sum"
    on_csr += "masked_matmul, rank 32", "@ 32 columns"
    assert [row[0] for row in rows] == [
        *(f"masked {name}, {layout}" for layout in layouts for name in statistics),
        "masked sum, 10000, axis 0",
        *(f"masked {name} and its gradient, {layouts[0]}" for name in ("sum", "var", "softmax")),
        *(f"CSR {name}, {lengths} rows" for lengths in ("even", "power-law") for name in on_csr),
        "masked to CSR, 40 x 40",
        "wngrad, 3355",
        "Adam, 3355",
        "sparse_wngrad, 163 rows of 104 x 64",
        "convolve, 419 by 15",
        "outer, 2 x 5 x 7",
    ]
    assert {len(row) for row in rows} == {len(header)}
    not_run = {row[header.index("PyTorch")] == "not run" for row in rows}
    assert not_run == {not torch.cuda.is_available()}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_pytorchs_forms_compute_the_same():
    for workload in table.workloads(SHRINK):
        assert "PyTorch" in table.checked_calls(workload, torch, "cpu")


def test_a_wrong_result_is_not_timed():
    workload = next(table.workloads(SHRINK))
    with pytest.raises(AssertionError, match="fastgrad: masked sum"):
        table.checked_calls(workload._replace(ours=lambda data, mask: (data.sum(1),)), None, "cpu")


@pytest.mark.parametrize(
    ("ours", "peers", "verdict"),
    [(1.2, (2, 2), "met"), (1.3, (2, 2), "missed"), (1, (2, 0.9), "missed"), (1, (2,), "unknown")],
)
def test_the_target_needs_the_bandwidth_and_both_peers(ours, peers, verdict):
    names = ("fastgrad", "CuPy", "PyTorch")
    times = {name: table.Timing(ms, 0) for name, ms in zip(names, (ours, *peers), strict=False)}
    workload = next(table.workloads(SHRINK))._replace(traffic=10**6)
    assert verdict in table.table_row(workload, times, copy_gb_per_s=1)
