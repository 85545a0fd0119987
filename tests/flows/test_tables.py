"""Which columns have a density, and action=predict."""

import numpy as np
import pandas as pd
import pytest

import relode
from relode.data.densities import density_set
from relode.data.files import ReadOptions
from relode.data.options import SampleOptions

ROWS = 400
COLUMNS = {
    "is constant": lambda a, b, rng: np.full(ROWS, 2.5),
    "is discrete": lambda a, b, rng: rng.poisson(3, ROWS),
    "is partly discrete": lambda a, b, rng: np.maximum(rng.normal(size=ROWS), -1),
    "duplicates 'a'": lambda a, b, rng: (1.8 * a + 32).round(2),
    "is a weighted sum of 'a', 'b'": lambda a, b, rng: a - 2 * b,
}


@pytest.mark.parametrize("cause", COLUMNS)
def test_a_column_without_a_density_is_refused_by_name(refusal, saved, rng, cause):
    a, b = rng.normal(0, 3, (2, ROWS)).round(2)
    assert f"'odd' {cause}" in refusal(*saved(a=a, b=b, odd=COLUMNS[cause](a, b, rng)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data=gaussians model=resnet", "Use model=flow"),
        ("model=flow", "takes data=gaussians"),
        ("data=roll field.nodes=3", "field.nodes does not apply"),
        ("data=roll field.activation=relu", "cannot have the activation"),
        ("data=roll optimizer=lbfgs", "random batches"),
        ("model=flow data=table data.path=x.csv data.target=a", "data.target does not apply"),
        ("model.kinetic=0.1 optimizer=gauss_newton", "no residuals"),
        ("data=cubic model.kinetic=0.1", "model.kinetic does not apply"),
    ],
)
def test_a_setting_without_a_meaning_is_refused(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


def test_an_untidy_table_gives_its_numbers_density_and_predicts(run, saved, rng):
    age = rng.normal(45, 9, ROWS).round().astype(object)
    age[7] = ""
    overrides = saved(id=rng.permutation(ROWS), name=["=a", "b"] * (ROWS // 2), age=age)
    result = run(*overrides, "trainer.max_steps=5")
    said = " ".join(result.out.split())
    for note in (
        "'id', which only numbers",
        "'name', which holds text",
        "1 row(s) with a missing",
        "'age' to 1",
    ):
        assert note in said
    run("action=predict", f"run={result.folder}", "input=points.csv", "output=out.csv")
    found, flow = pd.read_csv("out.csv"), relode.load(result.folder)
    assert list(found) == ["id", "name", "age", "log_density"] and found.name[0] == "'=a"
    assert list(np.flatnonzero(found.log_density.isna())) == [7]
    whole = found.dropna()
    np.testing.assert_allclose(whole.log_density, flow.log_prob(whole[["age"]].to_numpy().copy()), atol=1e-6)


def test_in_a_sweep_each_data_set_brings_its_model(run):
    sweep = run("-m", "data=circle,roll", "data.points=100", "trainer.max_steps=2", "model.kinetic=0.01")
    assert [type(relode.load(sweep.folder / job)).__name__ for job in "01"] == [
        "TablePredictor",
        "NormalisingFlow",
    ]


@pytest.mark.parametrize("columns", ["a", "ab"])
def test_copies_of_a_row_share_their_part_but_rounded_rows_need_not(
    saved, rng, columns, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)

    def parts_of_each_row(rows):
        saved(**dict(zip(columns, rows.T, strict=True)))
        points = density_set(
            SampleOptions(kind="table", path="points.csv", test_fraction=0.2), ReadOptions(), 0
        )
        return pd.DataFrame(rows).assign(part=points.parts).groupby([*range(len(columns))]).part.nunique()

    assert parts_of_each_row(np.tile(rng.normal(size=(100, len(columns))), (5, 1))).max() == 1
    assert parts_of_each_row(rng.normal(0, 6, (2000, len(columns))).round()).max() == 3
