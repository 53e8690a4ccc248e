"""SciPy follows a tensor's namespace only if SCIPY_ARRAY_API is set when it is imported."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

import fastgrad as fg
from tests.support import ROOT, assert_close

FUNCTIONS = [special.logsumexp, special.softmax, stats.skew, stats.zscore, stats.gmean, stats.sem]


@pytest.mark.thorough
def test_with_the_variable_set():
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/array_api/scipy_dispatching.py"],
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("function", FUNCTIONS)
def test_without_it_the_refusal_names_it(function):
    x = np.array([1.0, 2, 6])
    assert_close(function(fg.tensor(x)), function(x))
    with pytest.raises(TypeError, match="SCIPY_ARRAY_API=1 is set before"):
        function(fg.tensor(x, requires_grad=True))
    with pytest.raises(TypeError, match="SCIPY_ARRAY_API=1 is set before"):
        fg.grad(lambda x: function(x).sum())(x)
    with pytest.raises(TypeError, match="mask"):
        function(fg.masked_tensor(x, x < 5))
