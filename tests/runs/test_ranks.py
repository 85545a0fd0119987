import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode.optim.fit import Fit
from relode.optim.penalty import Penalty

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.posix]

TWO = ["trainer.devices=2", "trainer.strategy=ddp"]


@given(st.integers(1, 9), st.integers(1, 5))
def test_the_shares_sum_to_the_loss_however_few_the_samples(count, size):
    network = torch.nn.Linear(2, 3).double()
    inputs, targets = torch.randn(count, 5, dtype=torch.float64).split([2, 3], 1)
    fit = Fit(network, inputs, targets, penalty=Penalty(network, 0.1, 0.0))
    assert torch.allclose(sum(fit.share(rank, size) for rank in range(size)), fit.loss(), rtol=1e-13)


@pytest.mark.slow
def test_two_ranks_match_one_process_through_levels_a_sweep_and_an_interruption(
    command, run, signals, weights, monkeypatch
):
    arguments = ["data.points=61", "solver.steps=4", "model.levels=2", "optimizer=lbfgs", "backend=torch"]
    arguments.append("trainer.max_steps=12")
    alone = run(*arguments)
    share, shares = Fit.share, set()
    monkeypatch.setattr(Fit, "share", lambda fit, *which: shares.add(which) or share(fit, *which))
    signals[2] = signal.SIGTERM
    stopped = command("-m", *arguments, *TWO)
    assert stopped.code == 143
    together = run(f"resume={stopped.folder / '0'}")
    assert shares == {(0, 2)}
    assert torch.allclose(weights(together.folder), weights(alone.folder), rtol=0, atol=1e-9)
    assert together.metrics["train/loss"] == pytest.approx(alone.metrics["train/loss"], rel=1e-10)


@pytest.mark.slow
def test_a_rank_that_fails_ends_the_run_with_its_cause(refusal, own_field):
    field = own_field(f"assert os.getpid() == {os.getpid()} or self.calls < 9, 'out of luck'")
    message = refusal(*field, *TWO, "data.points=60", "solver.steps=4", "optimizer=adam")
    assert "Rank 1 has stopped (AssertionError: out of luck)" in message
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trainer.devices=2 optimizer=gauss_newton", "optimizer=gauss_newton"),
        ("trainer.devices=2 data=cubic", "data=cubic"),
        ("trainer.devices=2 model=square", "model=square"),
        ("trainer.devices=2 action=gradcheck", "action=gradcheck"),
        ("trainer.strategy=ddp", "several ranks"),
        ("trainer.devices=3", "past this machine's 2 core"),
    ],
)
def test_what_cannot_be_shared_is_refused(arguments, cause, refusal, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert cause in refusal(*arguments.split())
