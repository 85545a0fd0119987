import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import relode

TEXT = "gut' = -ka * gut\r\nconc' = ka * gut - ke * conc\r\ngut += dose\r\n"
TEXT += "gut(0) = 0; conc(0) = 0  # ${x}\r\nka ~ 1\r\nke ~ 0.1"


def level(times, dose):
    return dose * 2 / 1.7 * (np.exp(-0.3 * times) - np.exp(-2 * times))


@pytest.fixture
def drug(command):
    times = np.arange(20) / 2
    frame = pd.DataFrame({"hours": times, "dose": np.where(times == 0, 4, np.nan), "conc": level(times, 4)})
    frame.assign(conc=frame.conc + np.random.default_rng(0).normal(0, 0.01, 20)).to_csv(
        "drug.csv", index=False
    )
    Path("drug.ode").write_bytes(TEXT.encode("utf-8-sig"))
    return ["data=series", "data.path=drug.csv", "data.time=hours", "field=equations", "field.path=drug.ode"]


def test_a_run_reports_and_predicts_new_doses_without_its_files(drug, run):
    result, library = run(*drug), relode.fit("drug.csv", time="hours", equations=Path("drug.ode"))
    keys = [key for key in library.metrics if key != "fit_seconds"]
    assert {key: result.metrics[key] for key in keys} == {key: library.metrics[key] for key in keys}
    assert "test/rmse" not in result.metrics and "95 % low" in result.out
    pd.testing.assert_frame_equal(
        pd.read_csv(result.folder / "parameters.csv", index_col=0), library.parameters
    )
    assert {path.stem for path in (result.folder / "figures").iterdir()} >= {
        "fit",
        "states",
        "profiles",
        "correlations",
    }
    Path("drug.ode").unlink()
    Path("new.csv").write_text("hours,dose\n0,10\n1,\n5,\n")
    for folder in (result.folder, library.save("saved")):
        run("action=predict", f"run={folder}", "input=new.csv", "output=out.csv")
        found = pd.read_csv("out.csv")
        assert found.conc.tolist() == pytest.approx(level(found.hours, 10).tolist(), rel=0.01)
        assert found.gut[1] == pytest.approx(10 * np.exp(-2), abs=3 * found.gut_std[1])
        assert relode.load(folder).text == TEXT.replace("\r", "")


def test_rows_are_held_out_when_asked(drug, run, undrawn):
    assert run(*drug, "data.test_fraction=0.2").metrics["test/rmse"] < 0.03


def test_a_sweep_compares_models_by_their_aic(drug, run, undrawn):
    Path("plain.ode").write_text("conc' = -k * conc\nk ~ 1")
    result = run("-m", *drug[:-1], "field.path=plain.ode,drug.ode")
    assert "Run 1 is the best, with the lowest aic" in result.out
    assert "test/rmse" not in result.out


def test_the_gradient_passes_its_test(drug, run):
    assert run("action=gradcheck", *drug).metrics["gradcheck/passed"]


def test_a_fit_resumes_to_the_same_bits(drug, check_resuming, undrawn):
    check_resuming([*drug, "trainer.max_steps=8"], {2: signal.SIGINT})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer=adam", "Gauss-Newton"),
        ("gradient=adjoint", "exact sensitivities"),
        ("field.path=missing.ode", "no file"),
        ("field.path=null", "field.path=FILE"),
        ("data.inputs=[conc]", "do not use"),
    ],
)
def test_settings_that_cannot_apply_are_refused(drug, refusal, setting, message):
    assert message in refusal(*drug, setting)


def test_the_reports_page_shows_the_equations_and_the_estimates_as_text(drug, run, undrawn):
    Path("drug.ode").write_text(TEXT + "  # <b>rates</b>")
    result = run(*drug)
    run("action=report", f"run={result.folder}", "output=report")
    page = next(Path("report").glob("*.html")).read_text()
    assert "conc&#39; = ka * gut - ke * conc\n" in page and "&lt;b&gt;rates" in page and "<b>" not in page
    assert "95 % low" in page and f"<td>ka</td><td>{result.metrics['parameters/ka']:.6g}</td>" in page


def test_rows_are_chosen_on_the_command_line_and_again_when_predicting(drug, run, undrawn):
    frame = pd.read_csv("drug.csv").assign(what="conc", site="arm", lab=1)
    pd.concat([frame, frame.assign(site="leg", dose=None, conc=9.0)]).rename(
        columns={"conc": "value"}
    ).to_csv("drug.csv")
    chosen = ["data.long=[what,value]", "data.group=[lab,what]", 'data.where=site == "arm" and hours < 9']
    result = run(*drug, *chosen)
    assert result.metrics["parameters/ke"] == pytest.approx(0.3, rel=0.02)
    run("action=predict", f"run={result.folder}", "input=drug.csv", "output=out.csv")
    found = pd.read_csv("out.csv")
    assert (
        found.conc.tolist() == pytest.approx(level(found.hours, 4).tolist(), abs=0.03)
        and "warning" not in found
    )


def test_a_likelihood_passes_the_gradient_test_and_resumes(drug, run, check_resuming, undrawn):
    Path("drug.ode").write_text(TEXT + "\nconc ~ normal(a + b * conc); a ~ 0.1; b ~ 0.1 in [0, 1]")
    assert run("action=gradcheck", *drug).metrics["gradcheck/passed"]
    check_resuming(drug, {0: signal.SIGINT})


def test_a_run_without_unknowns_is_saved(drug, run, refusal, undrawn):
    Path("drug.ode").write_text(TEXT.replace("ka ~ 1", "ka = 2").replace("ke ~ 0.1", "ke = 0.3"))
    result = run(*drug)
    assert result.metrics["train/rmse"] == pytest.approx(0.01, rel=0.3)
    assert relode.load(result.folder).simulate([0, 1], inputs=[4, np.nan]).outputs[1] == pytest.approx(
        level(1, 4)
    )
    assert "no unknown" in refusal("action=gradcheck", *drug)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_the_exported_step_follows_the_equations(saved, lag, run, undrawn, suffix):
    Path("lag.ode").write_text("x' = k * (u - x); y = g * x; k ~ 2; g = 3")
    folder = run(*saved(lag.assign(y=3 * lag.y)), "field=equations", "field.path=lag.ode").folder
    assert "within" in run("action=export", f"run={folder}", f"output=step.{suffix}").out
    if suffix == "pt2":
        state, inputs, dt = torch.tensor([[[0.5], [0.5]], [[1], [1]], [[0.3], [9]]], dtype=torch.float64)
        state, output = torch.export.load("step.pt2").module()(state, inputs, dt)
        assert (state[0].item(), output[0].item() / 3) == pytest.approx(
            [1 - 0.5 * np.exp(-0.3)] * 2, rel=1e-5
        )
        assert state[1].isnan()
