"""Hand-set nets from the command."""

import csv
import sys

import numpy as np
import pytest
import torch
from torch import nn

import relode
from relode.relu.tents import takagi_series


def points(lower, upper):
    return torch.tensor(np.random.default_rng(0).uniform(lower, upper, (2000, 1)))


def test_the_square_attains_its_error_at_depth_20_and_loads_as_a_plain_net(run, undrawn):
    result = run("model=square", "model.depth=20", "trainer.max_steps=2")
    metrics, model, x = result.metrics, relode.load(result.folder), points(0, 1)
    assert metrics["test/max_error"] == pytest.approx(4.0**-21, rel=0.01, abs=0)
    assert metrics["test/max_error"] <= metrics["bound/total"] < 1.1 * metrics["bound/proven"]
    assert (metrics["net/width"], metrics["net/depth"]) == (3, 20)
    assert "trainer.max_steps has no effect" in result.out
    assert [type(layer) for layer in model.net] == [nn.Linear, nn.ReLU] * 20 + [nn.Linear]
    torch.testing.assert_close(model(x), x**2, rtol=0, atol=3e-13)
    assert model([[0.1]]).item() == pytest.approx(0.01, rel=0, abs=3e-13)
    for outside in (1.01, -1e-9, torch.nan):
        with pytest.raises(relode.InputError, match=r"outside \[0.0, 1.0\]"):
            model(torch.tensor([[0.5], [outside]]))


def test_any_parabola_is_built_on_any_interval_in_the_precision_asked_for(run, undrawn):
    result = run(
        "model=square", "data.coefficients=[-1,3,-2]", "data.interval=[-1,2]", "trainer.precision=32"
    )
    model, x = relode.load(result.folder), points(-1, 2).float()
    assert model(x).dtype == torch.float32
    assert 2 * 9 * 4.0**-11 < result.metrics["test/max_error"] < result.metrics["bound/total"]
    torch.testing.assert_close(model(x), -1 + 3 * x - 2 * x**2, rtol=0, atol=2e-5)
    assert "round-off outweighs" in result.out


def test_a_polynomial_net_predicts_within_its_bound_and_only_on_its_interval(run, undrawn, refusal, tmp_path):
    result = run("model=polynomial", "data.function=exp", "data.interval=[-1,2]", "model.tolerance=1e-8")
    metrics, predict = result.metrics, ("action=predict", f"run={result.folder}", "input=x.csv")
    assert metrics["test/max_error"] <= metrics["bound/total"] <= 1e-8
    assert metrics["bound/estimated"] > 0
    (tmp_path / "x.csv").write_text("name,x\na,2\nb,-1\nc,0.3\n")
    run(*predict, "output=y.csv")
    x, values = np.loadtxt(tmp_path / "y.csv", delimiter=",", skiprows=1).T
    assert x.tolist() == [2, -1, 0.3]
    np.testing.assert_allclose(values, np.exp(x), rtol=0, atol=1e-8)
    for cell, message in (("2.001", "x = 2.001 in line 3"), ("", "missing in line 3")):
        (tmp_path / "x.csv").write_text(f"name,x\na,2\nb,{cell}\n")
        assert message in refusal(*predict, "output=z.csv")
    assert not (tmp_path / "z.csv").exists()


def test_a_function_of_the_users_own_is_imported_again_only_on_trust(run, undrawn, refusal, tmp_path):
    (tmp_path / "own_curve.py").write_text("import math\ndef curve(x):\n    return math.erf(x)\n")
    folder = run("model=polynomial", "data.function=own_curve:curve", "model.tolerance=1e-3").folder
    del sys.modules["own_curve"]
    x = points(0, 1)
    torch.testing.assert_close(relode.load(folder)(x), torch.erf(x), rtol=0, atol=1e-3)
    assert "trust=true" in refusal(f"resume={folder}")
    assert "own_curve" not in sys.modules
    run(f"resume={folder}", "trust=true")


def test_a_self_similar_function_is_read_from_the_config_and_built_both_ways(run, undrawn):
    blancmange = (
        "model.weights=0.5",
        "model.maps=[[[0,0],[0.5,1],[1,0]]]",
        "model.source=[[0,0],[0.5,1],[1,0]]",
    )
    result, x = run("model=self_similar", *blancmange, "model.depth=5", "model.form=deep"), points(0, 1)
    metrics = result.metrics
    assert [metrics[key] for key in ("net/width", "net/depth", "wide/depth")] == [3, 31, 5]
    assert max(metrics["test/max_error"], metrics["wide/max_error"]) < 1e-13
    np.testing.assert_allclose(relode.load(result.folder)(x).detach(), 4 * takagi_series(x, 5, 2), atol=1e-13)


def test_the_takagi_net_is_measured_against_the_whole_series(run):
    result = run("experiment=takagi_family", "model.depth=6")
    # The rest of the series is the blancmange curve again, 2⁶ times smaller, and that peaks at ⅓.
    assert result.metrics["test/max_error"] == pytest.approx(2.0**-6 / 3, rel=0.01)
    assert (result.folder / "figures" / "takagi_family.png").exists()


def test_the_error_falls_fourfold_with_each_layer(run):
    folder = run("experiment=error_by_depth", "model.depth=5", "data.function=bump").folder
    rows = list(csv.DictReader((folder / "error_by_depth.csv").read_text().splitlines()))
    np.testing.assert_allclose([float(row["max_error"]) for row in rows], 4.0 ** -np.arange(2, 7))
    np.testing.assert_allclose([float(row["rmse"]) ** 2 for row in rows], 16.0 ** -np.arange(1, 6) / 30)
    assert (folder / "figures" / "error_by_depth.png").exists()


@pytest.mark.parametrize("name", ["parabolas", "activations"])
def test_an_experiment_draws_the_figure_of_its_name(run, name):
    assert (run(f"experiment={name}").folder / "figures" / f"{name}.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=square data.function=exp", "model=polynomial"),
        ("model=square data.points=100", "data.points does not apply"),
        ("model=takagi data.interval=[0,2]", "data.interval does not apply"),
        ("model=polynomial data.function=exp model.tolerance=1e-17", "below what"),
        ("model=polynomial data.function=math:nothing", "Cannot import"),
        ("model=width3 data.function=exp data.interval=[0,500]", "Rescale"),
        ("experiment=parabolas model=takagi", "takes model=square"),
    ],
)
def test_what_cannot_take_effect_is_refused(refusal, arguments, message):
    assert message in refusal(*arguments.split())
