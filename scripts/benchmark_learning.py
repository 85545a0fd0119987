"""Measure the ResNets' accuracy against their targets, with default settings, and print Markdown tables.

Needs the dev extra, and takes about 20 minutes on two cores. Name parts to run only those: points, adjoint,
multilevel, widths, tables, digits, shapes.
"""

from statistics import median

import numpy as np
import pandas as pd
from harness import SCRATCH, command, run_parts, show
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SEEDS = range(3)
HEADERS = ["`relode …`", "target", "median", "lowest", "under a finer solver", "seconds"]


def seeded(overrides: str, seeds: range = SEEDS) -> list[dict]:
    return [command(*overrides.split(), f"seed={seed}") for seed in seeds]


def middle(runs: list[dict], key: str, form: str = ".2%") -> str:
    return format(median(run[key] for run in runs), form)


def row(name: str, target: str, runs: list[dict], key: str = "test/accuracy", form: str = ".2%") -> list[str]:
    lowest = format(min(run[key] for run in runs), form)
    scores = [middle(runs, key, form), lowest, middle(runs, f"refined/{key}", form)]
    return [name, target, *scores, middle(runs, "fit_seconds", ".1f")]


def points() -> None:
    rows = [row("(the circle)", "99 %, none under 98 %", seeded("", range(5)))]
    rows.append(row("data=peaks", "98.5 %", seeded("data=peaks")))
    for field in ("antisymmetric", "hamiltonian"):
        for depth, target in (("", "99.5 %"), (" solver.steps=1024", "trains")):
            overrides = f"data=swiss_roll field={field}{depth}"
            rows.append(row(overrides, target, seeded(overrides)))
    show("Test accuracy on points", HEADERS, rows)
    runs = seeded("data=peaks data.task=regression")
    keys = {"test/rmse": ".4f", "refined/test/rmse": ".4f", "fit_seconds": ".1f"}
    show("The height of peaks", list(keys), [[middle(runs, *pair) for pair in keys.items()]])


def adjoint() -> None:
    overrides = "solver=dopri5 gradient=adjoint"
    show("The circle by the adjoint", HEADERS, [row(overrides, "98 %", seeded(overrides))])


def multilevel() -> None:
    rows = []
    for seed, run in enumerate(seeded("experiment=multilevel")):
        start = (f"model.start={run['folder']}", "field.nodes=64", f"seed={seed}", "trainer.max_steps=0")
        deeper = command(*start, "solver.steps=256")
        direct, reached = run["direct/seconds"], run.get("multilevel/seconds_to_direct_loss", np.inf)
        losses = (f"{run[f'{arm}/train/loss']:.2e}" for arm in ("direct", "multilevel"))
        accuracies = (f"{own['test/accuracy']:.2%}" for own in (run, deeper))
        rows.append(
            [seed, *losses, f"{direct:.1f}", f"{reached:.1f}", f"{reached / direct:.2f}", *accuracies]
        )
    headers = ["seed", "direct loss", "multilevel loss", "direct seconds", "seconds to its loss", "ratio"]
    title = "Multilevel training (targets: a ratio of at most 0.5, and under half a point lost)"
    show(title, [*headers, "accuracy", "with 256 steps"], rows)


def widths() -> None:
    runs, keys = seeded("experiment=widths"), ("test/accuracy", "refined/test/accuracy")
    rows = [[width, *(middle(runs, f"width_{width}/{key}") for key in keys)] for width in (2, 3)]
    show("The circle with coarse steps", ["width", "as trained", "under a finer solver"], rows)


def tables() -> None:
    rows = []
    for name in ("wine", "breast_cancer"):
        table, path = getattr(datasets, f"load_{name}")(as_frame=True).frame, SCRATCH / f"{name}.csv"
        table.to_csv(path, index=False)
        inputs, labels = table.drop(columns="target"), table["target"]
        runs = seeded(f"data=table data.path={path} data.target=target", range(5))
        for run in runs:
            is_test = pd.read_csv(run["folder"] / "split.csv")["part"] == "test"
            peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(
                inputs[~is_test], labels[~is_test]
            )
            run["peer"] = peer.score(inputs[is_test], labels[is_test])
            run["lead"] = 100 * (run["test/accuracy"] - run["peer"])
        leads = ", ".join(f"{run['lead']:+.1f}" for run in runs)
        scores = (middle(runs, key) for key in ("test/accuracy", "peer"))
        rows.append([name, *scores, leads, middle(runs, "fit_seconds", ".1f")])
    headers = ["table", "relode", "logistic regression", "points ahead, by seed", "seconds"]
    show("scikit-learn's tables, on the same split (target: within 2 points)", headers, rows)


def digits() -> None:
    pictures, path = datasets.load_digits(), SCRATCH / "digits.npz"
    np.savez(path, images=pictures.images, labels=pictures.target)
    runs = seeded(f"data=images data.path={path}")
    show("scikit-learn's digits", HEADERS, [row("data=images", "98 %", runs)])


def shapes() -> None:
    runs = seeded("data=shapes")
    scores = [*row("data=shapes", "0.85", runs, "test/iou", ".3f"), middle(runs, "threshold/test/iou", ".3f")]
    show("Segmentation, as IoU", [*HEADERS, "best threshold"], [scores])


if __name__ == "__main__":
    run_parts(points, adjoint, multilevel, widths, tables, digits, shapes)
