"""One job for each number of ranks runs all of `scenarios.py`, on the backend under test."""

import pytest

from .launch import run_ranks
from .scenarios import SCENARIOS


@pytest.mark.thorough
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_do_the_work_of_one_process(count):
    status, output = run_ranks(count, "-m", "tests.distributed.scenarios")
    assert status == 0, output
    assert [run.__name__ for run in SCENARIOS if f"passed: {run.__name__}" not in output] == []
