"""`relode.fit`, beside the command."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import relode

QUICK = {"inputs": ["u"], "latent": 0, "ensemble": 1, "hidden": [2], "decay": 1e-6}


class Lag(torch.nn.Module):
    def __init__(self, first_guess):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(first_guess))

    def forward(self, t, y, u):
        return self.rate * (u - y)


@pytest.fixture
def rows(lag):
    return lag.assign(y=lag.y + 0.3 * lag.y**2, t=lag.t.round(3))[:50]


def timeless(metrics):
    return {key: value for key, value in metrics.items() if key not in ("fit_seconds", "peak_memory_mb")}


def test_it_gives_the_commands_numbers_and_a_folder_like_the_commands(run, saved, rows, tmp_path, undrawn):
    chosen = [
        "data.inputs=[u]",
        "model.ensemble=2",
        "model.latent=0",
        "field.hidden=[2]",
        "model.decay=1e-6",
        "seed=3",
    ]
    command = run(*saved(rows), *chosen)
    files, state, dtype = {*tmp_path.rglob("*")}, torch.get_rng_state(), torch.get_default_dtype()
    result = relode.fit(rows, time="t", **QUICK | {"ensemble": 2}, seed=3)
    assert (files, dtype) == ({*tmp_path.rglob("*")}, torch.get_default_dtype())
    assert torch.equal(state, torch.get_rng_state())
    assert timeless(result.metrics) == timeless(command.metrics)
    assert result.verdict == command.metrics["verdict"] and result.verdict in " ".join(repr(result).split())
    assert result.plot().axes[0].get_ylabel() == "y"

    result.save("spring")
    assert json.loads(Path("spring/metrics.json").read_text()) == result.metrics
    torch.testing.assert_close(
        relode.load("spring").state_dict(), relode.load(command.folder).state_dict(), rtol=0, atol=0
    )
    run("action=predict", "run=spring", "input=data.csv", "output=out.csv", "warmup=10")
    written = pd.read_csv("out.csv")
    for source in (rows, "data.csv"):
        pd.testing.assert_frame_equal(result.predict(source, warmup=10), written, rtol=1e-12)
    assert "Repeat it" not in run("action=report", "run=spring").out
    with pytest.raises(relode.InputError, match="overwrites nothing"):
        result.save("spring")


@pytest.mark.filterwarnings("ignore:The input")
def test_any_frame_of_the_same_numbers_gives_the_same_fit_and_stays_as_it_was(lag):
    rows = lag[:20]
    rows.loc[7, "y"] = np.nan
    seconds = pd.to_timedelta((1000 * rows.t).round(), "s")
    plain = rows.assign(t=seconds.dt.total_seconds())
    dates = pd.DatetimeIndex(pd.Timestamp("2024-03-31", tz="Europe/Oslo") + seconds).rename(None)
    frames = [
        (plain, {"time": "t"}),
        (plain.drop(columns="t").set_index(dates).convert_dtypes(), {}),
        (plain.assign(t=seconds).astype({"y": object}).set_index("t"), {}),
        (plain.set_axis([5, 0, 1], axis=1), {"time": 5, "inputs": 0, "outputs": (1,)}),
    ]
    rates = []
    for frame, keywords in frames:
        before = frame.copy()
        result = relode.fit(frame, field=Lag(2e-3), **{"inputs": ["u"]} | keywords)
        rates.append(result.metrics["parameters/rate"])
        assert result.predict(frame, warmup=5).index.equals(frame.index)
        pd.testing.assert_frame_equal(frame, before)
    assert rates == pytest.approx([rates[0]] * 4, rel=1e-7)


def test_a_list_of_frames_is_several_records(lag):
    frames = [lag[start : start + 30] for start in (0, 30, 60, 90)]
    result = relode.fit(
        frames, time="t", inputs=["u"], field=Lag(0.3), solver=relode.FixedStep("rk4", steps=3)
    )
    grouped = pd.concat(frames, keys=[*"abcd"], names=["part", None])
    same = relode.fit(
        grouped, time="t", group="part", inputs=["u"], field=Lag(0.3), solver=relode.FixedStep("rk4", 3)
    )
    assert timeless(result.metrics) == timeless(same.metrics)
    assert result.metrics["parameters/rate"] == pytest.approx(1, rel=1e-6)


def test_a_field_is_saved_if_its_class_can_be_imported(lag, tmp_path, monkeypatch):
    (tmp_path / "lags.py").write_text("import torch\n" + Path(__file__).read_text().split("\n\n\n")[1])
    monkeypatch.syspath_prepend(tmp_path)
    field = __import__("lags").Lag(0.3)
    result = relode.fit(lag[:40], time="t", inputs=["u"], field=field)
    assert field.rate.item() == pytest.approx(0.3)
    with pytest.raises(relode.InputError, match=r"would run the code 'lags\.Lag'"):
        relode.load(result.save(tmp_path / "run"))
    loaded = relode.load(tmp_path / "run", trust=True)
    assert loaded.simulate(lag.t, lag.y[:3], lag.u).outputs[:, 0] == pytest.approx(lag.y, abs=1e-4)

    class Local(Lag):
        pass

    with pytest.raises(relode.InputError, match="top level of a module"):
        relode.fit(lag[:40], time="t", inputs=["u"], field=Local(0.3)).save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_a_time_limit_ends_the_fit_and_a_long_fit_shows_progress(rows, capsys, monkeypatch):
    monkeypatch.setattr("relode.optim.stages.progress.SECONDS_BETWEEN_LINES", 0)
    result = relode.fit(rows, time="t", **QUICK, max_time=1e-9)
    assert result.metrics["steps"] == 1 and "cut short by max_time" in " ".join(result.notes)
    assert "step 1 of at most" in capsys.readouterr().err
    relode.fit(rows, time="t", **QUICK, max_time=1e-9, progress=False)
    assert capsys.readouterr() == ("", "")


def test_names_stay_text_in_a_notebook(rows):
    result = relode.fit(rows.rename(columns={"y": "<b>"}), time="t", **QUICK, max_time=1e-9)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"time": None}, "with time=COLUMN, or give the time between rows as dt=NUMBER"),
        ({"dt": 0.1}, "Give either time or dt"),
        ({"hold": "cubic"}, "^hold says how inputs run .* Name them in inputs"),
        ({"residuals": "log"}, 'residuals="log" needs positive outputs, but .* in row'),
        ({"latent": -1}, "^latent=-1 cannot be used"),
        ({"hidden": [0]}, "^hidden=0 cannot be used"),
        ({"outputs": ["yy"]}, "the DataFrame has no column 'yy'. Did you mean 'y'"),
        ({"field": Lag(1.0), "inputs": "u", "ensemble": 3}, "^ensemble needs a network.* neural_term=True"),
        ({"field": Lag(1.0)}, "y holds outputs, then latent hidden states"),
        ({"field": lambda t, y: y}, "field must be an nn.Module"),
        ({"solver": "rk4"}, "solver must be a relode.FixedStep"),
        ({"time": "day"}, "which part is the day .* pass the DataFrame"),
    ],
)
def test_an_error_names_the_keyword(rows, keywords, cause):
    frame = rows.assign(day=[f"0{1 + row % 9}/0{1 + row // 9}/2024" for row in range(50)])
    with pytest.raises(relode.InputError, match=cause) as raised:
        relode.fit(frame, **{"time": "t"} | keywords)
    assert "data." not in str(raised.value) and "model." not in str(raised.value)


@pytest.mark.slow
def test_it_imports_neither_hydra_nor_lightning(rows, tmp_path):
    rows.to_csv(tmp_path / "data.csv", index=False)
    script = (
        f"import sys, relode; relode.fit('data.csv', time='t', max_time=1e-9, **{QUICK}).save('run'); relode.load('run');"
        "print([x for x in sys.modules if x.startswith(('hydra', 'omegaconf', 'pytorch_lightning', 'lightning'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.slow
def test_fits_in_threads_give_their_own_numbers_and_leave_pytorch_as_it_was(rows):
    def fit(seed):
        keywords = {"equations": "y' = k * (u - y); k ~ 2"} if seed % 2 else QUICK
        return timeless(relode.fit(rows, time="t", seed=seed, **keywords).metrics)

    state, expected = torch.get_rng_state(), [*map(fit, range(4))]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(fit, range(4))]
    assert found == expected
    assert expected[0] != expected[2]
    assert torch.get_default_dtype() == torch.float32 and torch.equal(state, torch.get_rng_state())


def test_notes_name_keywords(rows):
    notes = " ".join(relode.fit(rows.assign(y=rows.y.mask(rows.index == 20, 99)), time="t", **QUICK).notes)
    assert "outliers=False keeps them" in notes and "data." not in notes
