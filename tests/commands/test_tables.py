from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import relode

TABLE = ["data=table", "data.path=data.csv", "data.target=y"]
QUICK = [*TABLE, "model.decay=1e-4", "trainer.max_steps=60"]


@pytest.fixture
def frame(command):
    """y = 1000 + 50·x + the colour's offset, saved as data.csv."""
    rng = np.random.default_rng(0)
    made = pd.DataFrame({"x": rng.normal(size=150), "colour": rng.choice(["red", "green", "blue"], 150)})
    made["y"] = 1000 + 50 * made.x + made.colour.map({"red": 0, "green": 40, "blue": -40})
    made.to_csv("data.csv", index=False)
    return made


def predicted(run, folder, table):
    table.to_csv("new.csv", index=False)
    result = run("action=predict", f"run={folder}", "input=new.csv", "output=out.csv")
    return pd.read_csv("out.csv"), result.out


@pytest.mark.slow
def test_wine_is_classified_about_as_well_as_by_logistic_regression(run):
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "y"})
    wine["y"] = wine.y.map({0: "Barolo", 1: "Grignolino", 2: "Barbera"})
    wine.to_csv("data.csv", index=False)
    result = run(*TABLE)
    is_test, inputs = pd.read_csv(result.folder / "split.csv").part == "test", wine.drop(columns="y")
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(inputs[~is_test], wine.y[~is_test])
    assert result.metrics["test/accuracy"] >= peer.score(inputs[is_test], wine.y[is_test]) - 0.03
    found, _ = predicted(run, result.folder, inputs[inputs.columns[::-1]])
    assert list(found) == ["y", "p_Barbera", "p_Barolo", "p_Grignolino"]
    assert (found.y == wine.y)[is_test].mean() == result.metrics["test/accuracy"]
    np.testing.assert_allclose(found.iloc[:, 1:].sum(axis=1), 1)


def test_a_regression_is_scored_and_predicted_in_the_files_units(run, frame):
    result = run(*QUICK)
    is_test = pd.read_csv(result.folder / "split.csv").part == "test"
    errors = predicted(run, result.folder, frame.drop(columns="y"))[0].y - frame.y
    assert result.metrics["test/rmse"] == pytest.approx((errors[is_test] ** 2).mean() ** 0.5)
    assert result.metrics["test/rmse"] < 3


def test_the_test_rows_inform_neither_the_scaling_nor_the_weights(run, frame):
    first = run(*TABLE, "trainer.max_steps=60").folder
    frame.loc[pd.read_csv(first / "split.csv").part == "test", ["x", "y"]] *= 7
    frame.to_csv("data.csv", index=False)
    second = run(*TABLE, "trainer.max_steps=60").folder
    torch.testing.assert_close(
        relode.load(first).state_dict(), relode.load(second).state_dict(), rtol=0, atol=0
    )


def test_other_units_and_another_way_of_saving_give_the_same_fit(run, frame):
    clean = run(*QUICK).metrics["test/rmse"]
    frame["x"], frame["colour"] = frame.x * 1e4 + 3e5, frame.colour.str.upper()
    with open("data.csv", "w") as file:  # noqa: PTH123
        file.write("Exported measurements\n\n" + frame.to_csv(index=False, sep=";", decimal=",") + ";;\n")
    assert run(*QUICK).metrics["test/rmse"] == pytest.approx(clean, rel=1e-3)


def test_missing_and_unknown_cells_follow_the_stated_rule(run, frame):
    frame.loc[:2, "y"] = np.nan
    frame.to_csv("data.csv", index=False)
    result = run(*QUICK)
    assert "Left out 3 row(s) without a target" in result.out
    mean = frame.x[pd.read_csv(result.folder / "split.csv").part == "train"].mean()
    new = pd.DataFrame({"x": [np.nan, mean, 0, 0, 1e4], "colour": ["red", " Red", "mauve", None, "red"]})
    found, notes = predicted(run, result.folder, new)
    assert found.y[0] == pytest.approx(found.y[1]) and found.y[2] == found.y[3]
    assert all(words in " ".join(notes.split()) for words in ("Missing cells", "'mauve'", "Check the units"))


@pytest.mark.renders
def test_names_stay_text_in_figures_and_predictions(run, frame):
    names = {"red": "$x^$", "green": "<b>", "blue": "=1+1"}
    frame.assign(y=frame.colour.map(names)).to_csv("data.csv", index=False)
    found, _ = predicted(run, run(*QUICK).folder, frame)
    assert set(found.y) == {"$x^$", "<b>", "'=1+1"}


def test_noise_is_said_to_be_no_better_than_a_constant(run, frame):
    frame.assign(y=np.random.default_rng(1).normal(size=len(frame))).to_csv("data.csv", index=False)
    assert "no better than" in run(*TABLE, "model.decay=0", "trainer.max_steps=60").metrics["verdict"]


@pytest.mark.parametrize(
    ("change", "more", "cause"),
    [
        (lambda table: table.rename(columns={"y": "yy"}), [], "yy"),
        (lambda table: table.assign(y=1.5), [], "is constant"),
        (lambda table: table.assign(y=None), [], "holds nothing"),
        (lambda table: table[:6], [], "at least 10"),
        (lambda table: table[["y"]], [], "no usable column"),
        (lambda table: table.assign(x=["oops", *table.x[1:]]), [], "oops"),
        (lambda table: table, ["data.inputs=[x,y]"], "both an input and the target"),
    ],
)
def test_a_table_that_cannot_be_learnt_is_refused(refusal, frame, change, more, cause):
    change(frame).to_csv("data.csv", index=False)
    assert cause in refusal(*TABLE, *more)


def test_predict_names_a_missing_column_and_spares_its_input(run, refusal, frame):
    predict = ["action=predict", f"run={run(*TABLE, 'trainer.max_steps=0').folder}", "input=new.csv"]
    frame[["x"]].to_csv("new.csv", index=False)
    assert "colour" in refusal(*predict, "output=out.csv")
    for output in ("./new.csv", "data.csv"):
        assert "would write over" in refusal(*predict, f"output={output}")
    assert list(pd.read_csv("new.csv")) == ["x"]


def test_a_new_file_without_header_or_target_keeps_its_rows(run, refusal, frame):
    frame["rooms"] = frame.colour.map({"red": "1", "green": "2", "blue": "3+"})
    frame[["y", "x", "rooms"]].to_csv("data.csv", index=False, header=False)
    folder = run(*QUICK, "data.target=0").folder
    Path("new.csv").write_text("0,2\n,\n1,3+\n,\n,\n")
    run("action=predict", f"run={folder}", "input=new.csv", "output=out.csv")
    assert pd.read_csv("out.csv")["0"].tolist() == pytest.approx([1040, np.nan, 1010], abs=5, nan_ok=True)
    frame.assign(x=frame.x + 1e9).to_csv("data.csv", index=False)
    assert "'x' varies too little" in refusal(*QUICK, "trainer.precision=32")
