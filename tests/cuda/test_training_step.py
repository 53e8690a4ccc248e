"""A training step only queues work: the host never waits for the device."""

from tests.support import run_python, start_python

# Only the stand-in can see waits, so this runs on it even where a device answers.
STEPS = """
    from tests.cuda import standin
    standin.install()
    import numpy as np, fastgrad as fg

    model = fg.nn.Sequential(fg.nn.Linear(40, 50), fg.nn.ReLU(), fg.nn.Linear(50, 3))
    optimizer = fg.optim.WNGrad(model.parameters())
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 40)).astype(np.float32), rng.integers(3, size=64)
    rows = rng.permutation(64)[:32]

    def step(x, y):
        losses = fg.nn.functional.cross_entropy(model(x), y, reduction="none")
        grads = fg.per_sample_grads(losses, model.parameters())
        optimizer.step([total / len(y) for total in grads.clipped_sum(1.0)])
        return losses.mean()

    with standin.host_waits() as waits:
        first = step(x[rows], y[rows])
        step(fg.tensor(x)[rows], fg.tensor(y)[rows])
        last = step(fg.tensor(x)[fg.tensor(rows)], fg.tensor(y)[fg.tensor(rows)])
    with standin.host_waits() as downloads:
        learned = last.item() < first.item()
    print(waits, bool(downloads), learned)
"""


def test_a_clipped_wngrad_step_never_waits_for_the_host():
    assert run_python(STEPS, FASTGRAD_BACKEND="cuda") == "[] True True"


JITTED_STEPS = """
    from tests.cuda import standin
    standin.install()
    import numpy as np, fastgrad as fg

    layers = fg.nn.Linear(40, 50), fg.nn.ReLU(), fg.nn.Dropout(0.1), fg.nn.Linear(50, 3)
    model = fg.nn.Sequential(*layers)
    optimizer = fg.optim.Adam(model.parameters(), lr=0.01)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 40)).astype(np.float32), rng.integers(3, size=64)

    def step(x, y):
        optimizer.zero_grad()
        loss = fg.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    jitted = fg.jit(step)
    for batch in (x, y), (fg.tensor(x), fg.tensor(y)):
        first, counts = jitted(*batch), []
        for each in jitted, jitted, jitted, step:
            with standin.host_waits() as waits, standin.recorded("launch") as launches:
                last = each(*batch)
            assert not waits, waits
            counts.append(len(launches))
        print(last.item() < first.item(), counts[-2] < counts[-1], end=" ")
"""


def test_a_replayed_step_never_waits_and_launches_less():
    assert run_python(JITTED_STEPS, FASTGRAD_BACKEND="cuda") == "True True True True"


MASKED_STEPS = """
    from tests.cuda import standin
    standin.install()
    import numpy as np, fastgrad as fg

    rng = np.random.default_rng(0)
    table = fg.masked_tensor(rng.normal(size=(60, 40)), rng.random((60, 40)) < 0.5)
    bias = fg.tensor(rng.normal(size=40), requires_grad=True)
    for target in (table, table.to_sparse_csr()):
        with standin.host_waits() as waits:
            errors = target - bias
            weights = fg.softmax(errors - errors.mean(axis=0), axis=1)
            (weights.std(axis=0).sum() + errors.max()).backward()
        print(waits, end=" ")
    print(bool(bias.gradient().any()))
"""


def test_masked_and_sparse_reductions_never_wait_for_the_host():
    assert run_python(MASKED_STEPS, FASTGRAD_BACKEND="cuda") == "[] [] True"


COUNTED = """
    from tests.cuda import standin
    standin.install()
    import cupy, numpy as np, fastgrad as fg

    table, b, rows = cupy.zeros((50, 8), "f4"), cupy.ones(1, "f4"), cupy.arange(5)
    grad, x, y = cupy.ones((50, 8), "f4"), fg.ones((64, 40), "f4"), fg.zeros(64, int)
    model = fg.nn.Sequential(fg.nn.Linear(40, 50), fg.nn.ReLU(), fg.nn.Linear(50, 3))
    optimizer = fg.optim.WNGrad(model.parameters())

    def mlp():
        fg.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in (
        lambda: fg.optim.wngrad(table, b, grad, -0.1),
        lambda: fg.optim.sparse_wngrad(table, b, rows, grad[:5], -0.1),
        mlp,
    ):
        step()
        with standin.recorded("launch") as launches, standin.recorded("transfer") as transfers:
            step()
        print(len(launches), len(transfers))
"""


def test_a_step_launches_little():
    """The MLP's two transfers bring the verdicts on its labels and gradients, with no wait."""
    assert run_python(COUNTED, FASTGRAD_BACKEND="cuda").splitlines() == ["2 0", "5 0", "50 2"]


def test_a_fault_at_exit_fails_the_process():
    code = """
        from tests.support import start_backend
        start_backend()
        import cupy, fastgrad as fg
        fg.optim.wngrad(cupy.zeros(3), cupy.full(1, -1.0), cupy.ones(3), 0.1)
    """
    process = start_python(code, FASTGRAD_BACKEND="cuda")
    assert "seq_b" in process.communicate()[1]
    assert process.returncode == 120
