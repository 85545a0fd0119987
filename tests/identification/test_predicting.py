"""A saved model on new rows, from the command and from Python; and a fit that is interrupted."""

import signal

import numpy as np
import pandas as pd
import pytest
import torch

import relode
from relode.optim.stages.stage_run import StageRun

QUICK = ["data.inputs=[u]", "model.latent=0", "model.ensemble=3", "trainer.max_steps=24"]


@pytest.fixture
def folder(run, saved, lag):
    return run(*saved(lag), *QUICK).folder


def predicted(run, folder, table, *arguments):
    table.to_csv("new.csv", index=False)
    result = run("action=predict", f"run={folder}", "input=new.csv", "output=out.csv", *arguments)
    return pd.read_csv("out.csv"), " ".join((result.out + result.err).split())


def test_new_times_and_inputs_follow_the_closed_form(run, folder):
    t = 1000 + np.array([0, 0.1, 0.15, 0.7, 1, 3, 9])
    exact = 0.5 - 0.9 * np.exp(1000 - t)
    found, _ = predicted(
        run, folder, pd.DataFrame({"y": np.where(t < 1000.5, exact, np.nan), "u": 0.5, "t": t})
    )
    assert list(found) == ["t", "y", "y_std"]
    assert found.y.to_numpy() == pytest.approx(exact, abs=1e-3)
    simulation = relode.load(folder).simulate(t, exact[:3], np.full(7, 0.5))
    assert np.c_[simulation] == pytest.approx(found[["y", "y_std"]].to_numpy(), rel=1e-9)


def test_only_the_warm_up_is_read_and_rows_keep_their_order(run, folder, lag):
    spoilt = lag.assign(y=np.where(lag.index < 10, lag.y, 99))[::-1]
    found, _ = predicted(run, folder, spoilt, "warmup=10")
    assert found.y.to_numpy() == pytest.approx(lag.y[::-1], abs=2e-3)
    assert "not a forecast" in predicted(run, folder, lag)[1]
    found, said = predicted(run, folder, lag.assign(u=5 * lag.u), "warmup=10")
    is_marked = found.warning.str.contains("input outside", na=False)
    assert "Warning: The input 'u'" in said and is_marked[10:][lag.u.abs() > 0.5].all()
    assert not is_marked[lag.u.abs() < 0.2].any()
    assert "Check the units" in predicted(run, folder, lag.assign(y=1e3 * lag.y), "warmup=3")[1]
    holed = lag.assign(y=lag.y.where((lag.index != 2) & ((lag.index < 100) | (lag.index > 115))))
    assert "100 row(s) are warm-up" in predicted(run, folder, holed)[1]


def test_with_dt_a_row_of_empty_cells_takes_its_step(run, saved):
    t = 0.3 * np.arange(60)
    circle = pd.DataFrame({"a": np.cos(t), "b": np.sin(t)})
    holed = circle.copy()
    holed.iloc[[7, 8, 20, *range(50, 60)]] = np.nan
    folder = run(*saved(holed)[:2], "data.dt=0.3", "model.latent=0", "trainer.max_steps=12").folder
    assert predicted(run, folder, holed)[0].to_numpy() == pytest.approx(circle.to_numpy(), abs=1e-2)
    model = relode.load(folder)
    found = model.simulate(pd.to_timedelta(t, "s"), circle[["b", "a"]][:3]).outputs
    assert found == pytest.approx(circle.to_numpy(), abs=1e-2)
    with pytest.raises(relode.InputError, match="dates"):
        model.simulate(pd.date_range("2024", periods=3, tz="UTC"), circle[:3])


def test_what_cannot_be_simulated_is_refused(refusal, folder, lag):
    for table, words in ((lag.assign(y=lag.y[50:]), "holds no output"), (lag.drop(columns="u"), "'u'")):
        table.to_csv("new.csv", index=False)
        assert words in refusal(
            "action=predict", f"run={folder}", "input=new.csv", "output=out.csv", "warmup=9"
        )
    model = relode.load(folder)
    for arguments in (([1, 0], [0], [0, 0]), ([0, 1], [0]), ([0, 1], [0], [0, np.nan]), ([0], [0, 1], [0])):
        with pytest.raises(relode.InputError):
            model.simulate(*arguments)


def test_a_member_that_diverges_is_left_out_with_a_warning(folder, lag):
    model = relode.load(folder)
    with torch.no_grad():
        model.members[0].field.linear.fill_(1e4)
    with pytest.warns(match="1 of 3 members diverged"):
        outputs = model.simulate(lag.t, lag.y[:5], lag.u).outputs
    assert outputs[:, 0] == pytest.approx(lag.y, abs=2e-3)


@pytest.mark.parametrize("more", [[], ["optimizer=adam", "trainer.max_steps=60"]], ids=["search", "adam"])
@pytest.mark.slow
def test_a_fit_interrupted_in_every_stage_ends_on_the_same_bits(command, run, saved, lag, monkeypatch, more):
    rows = lag.assign(y=lag.y + 0.3 * lag.y**2)[:30]
    monkeypatch.setattr("relode.identification.blackbox.fitter.MOST_FOLDS", 1)
    arguments = [*saved(rows), "data.inputs=[u]", "model.latent=0", "model.ensemble=2", *more]
    whole, advance = run(*arguments), StageRun.step

    def interrupted(self, *given):
        if self.outcome.steps == 1:
            signal.raise_signal(signal.SIGTERM)
        return advance(self, *given)

    monkeypatch.setattr(StageRun, "step", interrupted)
    result, stops = command(*arguments), 0
    while result.metrics["status"] == "interrupted":
        result, stops = command(f"resume={result.folder}"), stops + 1
    assert stops > 6
    for key in ("steps", "test/rmse", "val/rmse", "test/coverage"):
        assert result.metrics[key] == whole.metrics[key]
    torch.testing.assert_close(
        *(relode.load(own.folder).state_dict() for own in (result, whole)), rtol=0, atol=0
    )


def test_the_state_is_found_afresh_after_a_long_gap(run, saved, lag, undrawn):
    paused = lag.assign(t=lag.t + 1e7 * np.searchsorted([90, 110], lag.index))
    result = run(*saved(paused), "data.inputs=[u]", "model.latent=0", "trainer.max_steps=12")
    assert result.metrics["test/rmse"] < 2e-3 and "afresh" in result.out
    outputs = relode.load(result.folder).simulate(paused.t, paused.y[:114], paused.u).outputs
    assert outputs[:, 0] == pytest.approx(lag.y, abs=2e-3)
