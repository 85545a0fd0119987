"""Rests, linearisations, simulation without measurements and the exported step, against closed forms."""

import json
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.integrate import odeint
from scipy.signal import lsim

import relode

pytestmark = pytest.mark.filterwarnings("error::relode.AccuracyWarning")

SPRING = "x'' = 4 * u - c * x' - k * x - x^3\nmm = 1000 * x + 50\nc ~ 1; k ~ 2"


def spring(u, dt=0.2, start=(0, 0)):
    """In millimetres from another zero. Under u = 0.5 it rests at x = 1."""
    states = [np.array(start, float)]
    for level in u[:-1]:
        path = odeint(
            lambda x, _, u=level: [x[1], 4 * u - 0.8 * x[1] - x[0] - x[0] ** 3], states[-1], [0, dt]
        )
        states.append(path[1])
    return pd.DataFrame({"t": dt * np.arange(len(u)), "u": u, "mm": 1000 * np.array(states)[:, 0] + 50})


KEYWORDS = {
    "terms": {"inputs": "u"},
    "network": {"inputs": "u", "latent": 1, "hidden": [12], "decay": 1e-9, "ensemble": 3},
    "equations": {"equations": SPRING},
}


@cache
def fitted(name):
    frame = spring(np.random.default_rng(0).uniform(-1, 1, 25).repeat(12))
    return relode.fit(frame, time="t", progress=False, **KEYWORDS[name])


@pytest.mark.parametrize(("name", "tolerance"), [("terms", 0.01), ("network", 0.05), ("equations", 1e-4)])
def test_the_rest_and_its_linearisation_are_the_springs(name, tolerance):
    model = fitted(name).model
    outputs, stable = model.steady_state(0.5)
    assert stable and outputs == pytest.approx([1050], rel=tolerance)
    system, t = model.linearize({"u": 0.5}), np.linspace(0, 8, 50)
    expected = lsim(([4000], [1, 0.8, 4]), np.ones(50), t)[1]
    assert lsim(system, np.ones(50), t)[1] == pytest.approx(expected, abs=2000 * tolerance)
    u = np.r_[np.full(10, 0.5), np.full(40, -0.2)]
    simulation = model.simulate(0.2 * np.arange(50), None, inputs=u)
    assert simulation.outputs[:, 0] == pytest.approx(spring(u, start=(1, 0)).mm, abs=2000 * tolerance)
    predicted = fitted(name).predict(pd.DataFrame({"t": 0.2 * np.arange(50), "u": u}))
    assert predicted.mm.to_numpy() == pytest.approx(simulation.outputs[:, 0])
    for wrong in (None, [1, 2], np.nan):
        with pytest.raises(relode.InputError, match="one finite number"):
            model.steady_state(wrong)


@pytest.mark.parametrize(("name", "state"), [("terms", [50, 0]), ("equations", [0, 0])])
def test_a_linearisation_about_a_given_state(name, state):
    poles = np.linalg.eigvals(fitted(name).model.linearize(0.5, state).A)
    assert np.sort_complex(poles) == pytest.approx(np.sort_complex(np.roots([1, 0.8, 1])), rel=0.02)


def test_the_rest_nearest_the_data_is_taken_and_an_unstable_one_is_called_so():
    t = np.linspace(0, 3, 30)
    for start, rest, stable in ((-2.5, -1, True), (1e-3, 0, False)):
        x = odeint(lambda x, _: x - x**3, start, t)[:, 0]
        model = relode.fit(
            pd.DataFrame({"t": t, "x": x}), time="t", equations="x' = a * x - x^3; a ~ 2"
        ).model
        assert model.steady_state() == (pytest.approx([rest], abs=1e-4), stable)


@pytest.mark.parametrize("flow", [0.2, 400])
def test_a_rest_beside_the_end_of_a_square_root_or_far_from_the_data_is_found(flow):
    t = np.linspace(0, 60, 30)
    frame = pd.DataFrame({"t": t, "q": 2.0, "h": odeint(lambda h, _: 2 - 0.4 * h**0.5, 5, t)[:, 0]})
    model = relode.fit(frame, time="t", equations="h' = q - c * sqrt(h); c ~ 1").model
    assert model.steady_state(flow) == (pytest.approx([(flow / 0.4) ** 2], rel=1e-5), True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x' = -k * x; z' = k * x; z(0) = 0; k ~ 1", "no isolated rest"),
        ("x' = -k * x + t; k ~ 1", "reads the time"),
    ],
)
def test_equations_without_a_rest_are_refused(text, words):
    frame = pd.DataFrame({"t": np.arange(9.0), "x": np.exp(-np.arange(9) / 3)})
    with pytest.raises(relode.InputError, match=words):
        relode.fit(frame, time="t", equations=text).model.steady_state()


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("network", "onnx"),
        pytest.param("terms", "onnx", marks=pytest.mark.slow),
        pytest.param("terms", "pt2", marks=pytest.mark.slow),
    ],
)
def test_the_exported_step_repeats_the_simulation(run, tmp_path, undrawn, name, suffix):
    model, extra = fitted(name).model, {"relode.json": ""}
    run("action=export", f"run={fitted(name).save(tmp_path / 'fit')}", f"output=step.{suffix}")
    if suffix == "onnx":
        session = onnxruntime.InferenceSession("step.onnx")
        about = json.loads(session.get_modelmeta().custom_metadata_map["relode"])

        def step(*arrays):
            return session.run(None, dict(zip(("state", "input", "dt"), arrays, strict=True)))
    else:
        module = torch.export.load("step.pt2", extra_files=extra).module()
        about = json.loads(extra["relode.json"])

        def step(*arrays):
            return [x.numpy() for x in module(*map(torch.tensor, arrays))]

    rng = np.random.default_rng(0)
    gaps, u = rng.uniform(0.05, 0.4, 40), np.r_[about["rest_inputs"], rng.uniform(-1, 1, 40)]
    state, outputs = np.array([about["rest"]]), []
    for gap, level in zip(gaps, u, strict=False):
        state, output = step(state, np.array([[level]]), np.array([[gap]]))
        outputs.append(output[0])
    assert np.array(outputs) == pytest.approx(
        model.simulate(np.r_[0, gaps.cumsum()], None, u).outputs[1:], rel=1e-8
    )
    assert np.isnan(step(state, np.zeros((1, 1)), np.array([[2 * about["longest_dt"]]]))[1]).all()
