import base64
import csv
import io
import json
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from relode.figures.sweeps import Curves, learning_curves, over_seeds

LOSSES = {("euler", 0): 4.0, ("euler", 1): 1.0, ("euler", 2): 7.0, ("rk4", 0): 2.0, ("rk4", 1): 3.0}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def images(self):
        assert all(link.startswith("data:image/") for link in self.links)
        return [Image.open(io.BytesIO(base64.b64decode(link.partition(",")[2]))) for link in self.links]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_run(folder, overrides, metrics):
    folder.mkdir(parents=True)
    (folder / "overrides.yaml").write_text(json.dumps(overrides))
    (folder / "metrics.json").write_text(json.dumps({"status": "finished"} | metrics))


@pytest.fixture
def sweep(tmp_path):
    """The test score ranks the runs the other way round."""
    for number, ((solver, seed), loss) in enumerate(LOSSES.items()):
        overrides = ["data=cubic", f"solver={solver}", f"seed={seed}"]
        write_run(tmp_path / "sweep" / str(number), overrides, {"val/rmse": loss, "test/rmse": 1 / loss})
    failure = {"status": "failed", "error": "It blew up.", "val/rmse": 0.0}
    write_run(tmp_path / "sweep/5", ["data=cubic", "solver=rk4", "seed=2"], failure)
    return tmp_path / "sweep"


def test_what_varied_unseen_is_named(tmp_path, run):
    write_run(tmp_path / "s/0", ["gradient=direct"], {"optimizer": "gauss_newton", "val/accuracy": 0.9})
    write_run(tmp_path / "s/1", ["gradient=adjoint"], {"optimizer": "adam", "val/rmse": 0.125})
    write_run(tmp_path / "s/2", ["action=gradcheck"], {"gradcheck/passed": False})
    out = run("action=report", "run=s", "output=s.csv").out
    assert "not passed in run 2" in out and "0.125" in out
    assert [row["optimizer"] for row in rows(tmp_path / "s.csv")][:2] == ["gauss_newton", "adam"]


def test_each_task_is_ranked_apart(tmp_path, run):
    """Run 4 failed before it stored a config, and the number of points makes no other task."""
    for number, (end, points, error) in enumerate([(1, 30, 0.2), (1, 60, 0.1), (9, 30, 5.0), (9, 60, 7.0)]):
        overrides = ["data=cubic", f"data.end={end}", f"data.points={points}"]
        write_run(tmp_path / f"s/{number}", overrides, {"val/rmse": error})
        config = {"data": {"kind": "cubic", "end": float(end), "points": points}, "model": {"kind": "resnet"}}
        (tmp_path / f"s/{number}/config.yaml").write_text(json.dumps(config))
    write_run(tmp_path / "s/4", ["data=cubic", "data.end=9", "data.points=0"], {"status": "failed"})
    _, short, long = run("action=report", "run=s").out.split("Task: ")
    assert short.startswith("data=cubic data.end=1.0") and "Run 1 is the best" in short
    assert "Run 2 is the best" in long and "Run 4 data.points=0: failed" in long
    page = Page(tmp_path / "s/report/report.html")
    assert "Run 1 is the best" in page.text and "Run 2 is the best" in page.text and len(page.images()) == 2
    for name in ("summary.csv", "runs.csv"):
        assert [row["task"][-3:] for row in rows(tmp_path / "s/report" / name)] == ["1.0"] * 2 + ["9.0"] * 3


def test_a_sweep_ranks_models_only_against_the_same_function(run, undrawn):
    out = run("-m", "model=square,takagi", "model.depth=2,3").out
    assert [line.split()[1] for line in out.splitlines() if "is the best" in line] == ["1", "3"]


def test_the_terminal_the_tables_and_the_page_agree(sweep, run):
    out = run("action=report", "run=sweep").out
    page = Page(sweep / "report/report.html")
    for text in (out, page.text):
        for part in ("4 ± 3", "2.5 ± 0.71", "2 of 3", "It blew up.", "6 runs: 5 finished, 1 failed."):
            assert part in text
        # The luckiest seed is one of Euler's.
        assert "relode -m data=cubic solver=rk4 seed=0,1,2" in text
        assert "lowest mean val/rmse over 2 of its 3 seeds: 2.5" in " ".join(text.split())
    euler, rk4 = rows(sweep / "report/summary.csv")
    assert (euler["solver"], rk4["causes"], "data" in euler) == ("euler", "It blew up.", False)
    assert float(euler["test/rmse std"]) == pytest.approx(np.std([1 / 4, 1, 1 / 7], ddof=1), rel=1e-14)
    assert [row["status"] for row in rows(sweep / "report/runs.csv")] == ["finished"] * 5 + ["failed"]
    assert len(page.images()) == 1


def test_choosing_on_the_test_score_is_pointed_out(sweep, run):
    out = run("action=report", "run=sweep", "metric=test/rmse", "output=alone.csv").out
    assert "The row solver=rk4" in out
    assert "flatters" in out
    assert len(rows(sweep.parent / "alone.csv")) == 2


def test_a_damaged_job_is_a_failure_and_the_rest_is_reported(sweep, run):
    (sweep / "1/metrics.json").write_text('{"status": "fini')
    out = run("action=report", "run=sweep", "output=alone.csv").out
    assert "1/metrics.json is damaged" in out
    assert "The row solver=rk4 (runs 3, 4, 5) is the best" in out


def test_a_report_is_refused_with_a_reason(sweep, refusal):
    (sweep.parent / "runs.csv").write_text("mine")
    assert "writes over no file" in refusal("action=report", "run=sweep", "output=.")
    assert "writes over no file" in refusal("action=report", "run=sweep", "output=runs.csv")
    assert (sweep.parent / "runs.csv").read_text() == "mine"
    assert "Did you mean 'val/rmse'" in refusal("action=report", "run=sweep", "metric=val/rms")
    assert "no metrics.json" in refusal("action=report", "run=nowhere")


def test_columns_and_the_mode_are_the_readers_choice(sweep, run, refusal):
    out = run("action=report", "run=sweep", "metric_mode=max", "columns=[test/rmse]").out
    assert "The row solver=euler" in out and "highest mean val/rmse" in " ".join(out.split())
    table = (sweep / "report/summary.tex").read_text()
    assert r"solver & finished & val/rmse & test/rmse \\" in table
    assert r"euler & 3 of 3 & $\mathbf{4} \pm 3$ & $0.4643 \pm 0.47$ \\" in table
    assert "Did you mean 'test/rmse'" in refusal("action=report", "run=sweep", "columns=[test/rms]")


def test_a_setting_that_followed_the_swept_one_is_a_column(run, undrawn):
    sweep = run("-m", "data.points=40", "solver.steps=2,4", "seed=0,1", "trainer.max_steps=1")
    run("action=report", f"run={sweep.folder}", "output=s.csv")
    assert [(row["solver.steps"], row["field.nodes"], row["runs"]) for row in rows(Path("s.csv"))] == [
        ("2", "2", "2"),
        ("4", "4", "2"),
    ]


def test_an_edited_config_file_gives_another_row(tmp_path, run):
    for number, width in enumerate([8, 8, 32]):
        write_run(tmp_path / f"s/{number}", ["model=mine", f"seed={number % 2}"], {"val/loss": 1 / width})
        config = {"seed": number % 2, "model": {"_target_": "mine.Net", "width": width, "seed": number % 2}}
        (tmp_path / f"s/{number}/config.yaml").write_text(json.dumps(config))
    run("action=report", "run=s", "output=s.csv")
    assert [(row["model.width"], row["runs"]) for row in rows(tmp_path / "s.csv")] == [
        ("8", "2"),
        ("32", "1"),
    ]


def test_a_band_spans_the_seeds_and_a_run_that_has_ended_keeps_its_value():
    short = {"steps": np.array([1.0, 2.0]), "values": np.array([4.0, 2.0])}
    long = {"steps": np.array([0.0, 4.0]), "values": np.array([8.0, 0.0])}
    places, values = over_seeds([short, long], "steps")
    assert (places.tolist(), values.tolist()) == ([1, 2, 4], [[4, 2, 2], [6, 4, 0]])


@pytest.mark.renders
def test_the_curves_are_those_that_were_logged_and_are_drawn_as_vectors(run, undrawn):
    sweep = run("-m", "data=cubic", "data.points=5", "optimizer=adam", "trainer.max_steps=4", "seed=0,1")
    curve = json.loads((sweep.folder / "1/curves.json").read_text())["train/loss"]
    assert (curve["steps"], curve["evaluations"]) == ([1, 2, 3, 4], [40, 80, 120, 160])
    assert curve["seconds"] == sorted(curve["seconds"])
    run("action=report", f"run={sweep.folder}")
    assert Image.open(sweep.folder / "report/curves.png").width > 1000
    for name in ("curves.pdf", "scores.pdf"):
        content = (sweep.folder / "report" / name).read_bytes()
        assert content.startswith(b"%PDF") and b"/Subtype /Image" not in content and b"/Type3" not in content


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a_b&c%", r"a\_b\&c\%"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("λΔ", r"$\lambda$$\Delta$"),
        ("[1]$#", r"{[}1{]}\$\#"),
        ("^^M~--", r"\textasciicircum{}\textasciicircum{}M\textasciitilde{}-{}-"),
    ],
)
def test_names_stay_text_in_latex(tmp_path, run, name, written):
    for number, value in enumerate([name, "plain"]):
        write_run(tmp_path / f"s/{number}", [f"data.inputs={value}"], {name: 1.5e-7})
    run("action=report", "run=s", "output=s.tex")
    assert f"\n{written} " in (tmp_path / "s.tex").read_text()


NAMES = ["$x^$", "<b>", "=1+1", "\x1b[31mred"]


@pytest.mark.renders
def test_names_stay_text_in_figures_the_terminal_the_page_and_csv(run, tmp_path):
    """Matplotlib would fail on `$x^$`, were it typeset."""
    values = np.random.default_rng(0).normal(size=(40, 4))
    with (tmp_path / "odd.csv").open("w") as file:
        lines = [[*row, NAMES[index % 4]] for index, row in enumerate(values)]
        csv.writer(file).writerows([[*NAMES, "$y_$"], *lines])
    targets = ",".join(f'"{name}"' for name in ("$x^$", "$y_$", "=1+1", "<b>"))
    table = [
        "data=table",
        "data.path=odd.csv",
        f"data.target={targets}",
        "model.decay=0",
        "trainer.max_steps=0",
    ]
    sweep = run("-m", *table)
    report = run("action=report", f"run={sweep.folder}")
    for out in (sweep.out, report.out):
        assert "\x1b" not in out
        assert all(name in out for name in NAMES[:3])
    page = Page(sweep.folder / "report/report.html")
    assert "b" not in page.tags
    assert "<b>" in page.text
    assert len(page.images()) == len(list(sweep.folder.glob("*/figures/*")))
    for number, name in enumerate(NAMES):
        write_run(tmp_path / f"chart/{number}", [f"data.inputs={name}"], {"val/rmse": number})
    run("action=report", "run=chart")
    assert len(Page(tmp_path / "chart/report/report.html").images()) == 1
    assert rows(sweep.folder / "report/summary.csv")[2]["data.target"] == "'=1+1"
    predicted = run("action=predict", f"run={sweep.folder / '1'}", "input=odd.csv", "output=out.csv")
    cells = [cell for row in csv.reader((tmp_path / "out.csv").open()) for cell in row]
    assert "p_=1+1" in cells
    assert not [cell for cell in cells if cell.startswith("=")]
    assert "\x1b" not in predicted.out + predicted.err
    run(*shlex.split(report.out.partition("Repeat it with: relode")[2].splitlines()[0]))


def test_a_legend_of_long_entries_stays_within_the_figure():
    labels = [
        f"solver=dopri5 gradient=checkpoint optimizer.lr=0.003 model.width=12{n} backend=torch"
        for n in range(6)
    ]
    curve = dict.fromkeys(("steps", "seconds", "evaluations", "values"), np.arange(1.0, 4.0))
    figure = learning_curves([Curves("", labels, {"loss": [[curve]] * 6})])
    figure.draw_without_rendering()
    box = figure.subfigs[0].legends[0].get_window_extent()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1 and box.y0 >= 0
