"""Points whose density is to be learnt: three generated ones, and the columns of numbers in a user's table."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from relode import limits
from relode.data import generated
from relode.data.files import ReadOptions, Table, read_table
from relode.data.options import SampleOptions
from relode.data.samples import Samples, held_out
from relode.data.sets import DataSet
from relode.data.table import MOST_NUMBERED_CLASSES, ROW_NAMES, is_row_names
from relode.errors import InputError, enumerated

GENERATED = {"gaussians": generated.gaussians, "roll": generated.roll, "checkerboard": generated.checkerboard}
TRAINING_POINTS, VALIDATION_POINTS, TEST_POINTS = 200_000, 2000, 10_000
# Of the rows that are not the test's. More validation rows would cost time, and hardly change where training stops.
VALIDATION_SHARE, MOST_VALIDATION_ROWS = 0.15, 4000
# Training rows: in all, and for each column, without which not even a covariance can be estimated.
LEAST_ROWS, LEAST_ROWS_PER_COLUMN = 20, 2
# A value is a point mass if it fills this share of the rows and so many, and is this many times as frequent as the
# values beside it. Rounding alone makes neighbours about equally frequent.
ATOM_SHARE, ATOM_ROWS, ATOM_EXCESS = 0.02, 10, 10
# A column follows from others if what they leave of its variance is within this multiple of their rounding's.
ROUNDING_SLACK, ROUND_OFF = 2.0, 1e-12
# Rounding is worth a note from this share of a column's deviation on.
NOTED_ROUNDING = 0.02
# Repeated rows are copies unless, for half of so many, another row is within this many steps of rounding.
MOST_COMPARED, NEIGHBOURING_STEPS = 200, 1.5
REMEDY = "Name the other columns in data.inputs."


def density_set(data: SampleOptions, reading: ReadOptions, seed: int) -> DataSet:
    """Its samples have no targets. Its spec has the `columns`, and the `resolution` to which each is rounded."""
    rng = np.random.default_rng(seed)
    if data.kind == "table":
        assert data.path
        return _from_table(read_table(data.path[0], reading), data, rng)
    counts = (data.points or TRAINING_POINTS, VALIDATION_POINTS, TEST_POINTS)
    train, validation, test = map(_unlabelled, map(GENERATED[data.kind], counts, rng.spawn(3)))
    return DataSet(
        spec={"columns": ["x", "y"], "resolution": [0.0, 0.0]},
        train=train,
        validation=validation,
        test=test,
        settings={"data.points": counts[0]},
    )


def _unlabelled(points: np.ndarray) -> Samples:
    return Samples(inputs=points, targets=points[:, :0])


def _from_table(table: Table, data: SampleOptions, rng: np.random.Generator) -> DataSet:
    notes = list[str]()
    columns = _columns_of_numbers(table, data.inputs, notes)
    values = np.column_stack([table.numbers(name) for name in columns])
    is_whole = ~np.isnan(values).any(1)
    if not is_whole.all():
        holed = [
            f"'{name}'" for name, column in zip(columns, values.T, strict=True) if np.isnan(column).any()
        ]
        notes.append(
            f"Left out {(~is_whole).sum()} row(s) with a missing cell in {enumerated(holed)}, first "
            f"{table.where(int(is_whole.argmin()))}."
        )
    parts = np.full(len(table), "unused", dtype=object)
    originals, original_of = _without_copies(values[is_whole])
    if copies := is_whole.sum() - len(originals):
        notes.append(
            f"{copies} row(s) are copies of others. They share their part, so that none is tested on itself."
        )
    parts[is_whole] = _split(originals, data.test_fraction or 0, rng)[original_of]
    train, validation, test = (values[parts == part] for part in ("train", "val", "test"))
    if (count := len(np.unique(original_of[parts[is_whole] == "train"]))) < (
        least := max(LEAST_ROWS, LEAST_ROWS_PER_COLUMN * len(columns))
    ):
        raise InputError(
            f"{table.path.name} leaves {count} row(s) to train on, and the density of {len(columns)} "
            f"column(s) needs at least {least}. {' '.join(notes[-1:])}".strip()
        )
    resolution = np.array(
        [_resolution(name, column) for name, column in zip(columns, originals.T, strict=True)]
    )
    for name, column in zip(columns, train.T, strict=True):
        if not np.ptp(column):
            raise InputError(
                f"The column '{name}' is constant in the training rows, so it has no density. {REMEDY}"
            )
    _check_independent(columns, train, resolution)
    if rounded := [
        f"'{name}' to {step:.3g}"
        for name, step, deviation in zip(columns, resolution, train.std(0), strict=True)
        if step > NOTED_ROUNDING * deviation
    ]:
        notes.append(f"Training spreads rounded values evenly over their step: {enumerated(rounded)}.")
    return DataSet(
        spec={"columns": columns, "resolution": resolution.tolist()},
        train=_unlabelled(train),
        validation=_unlabelled(validation),
        test=_unlabelled(test),
        is_split=True,
        notes=[*table.notes, *notes],
        settings={"data.inputs": columns},
        parts=parts,
    )


def _columns_of_numbers(table: Table, named: Sequence[str | int] | None, notes: list[str]) -> list[str]:
    contents = {"text": "holds text", "date": "holds dates", "empty": "is empty"}
    columns = []
    for name in table.names if named is None else dict.fromkeys(map(table.find, named)):
        reason = contents.get(table.kind(name))
        if reason and named is not None:
            raise InputError(
                f"The column '{name}' {reason}, so it has no density. Take it out of data.inputs."
            )
        if not reason and named is None and _numbers_the_rows(table, name):
            reason = "only numbers the rows"
        if reason:
            notes.append(f"Left out the column '{name}', which {reason}.")
        else:
            columns.append(name)
    if not columns:
        raise InputError(f"{table.path.name} has no column of numbers. {' '.join(notes[-3:])}")
    limits.check_count("The number of a density's columns", len(columns), limits.DENSITY_COLUMNS)
    return columns


def _numbers_the_rows(table: Table, name: str) -> bool:
    """Row names, or identifiers in any order."""
    values = table.numbers(name)
    is_identifier = (
        ROW_NAMES.fullmatch(name) and (values % 1 == 0).all() and len(np.unique(values)) == len(values)
    )
    return bool(is_identifier) or is_row_names(table, name)


def _without_copies(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are no copies, and each row's place among those.

    Rounding makes rows equal too, but then others lie one step away. Copies stand alone.
    """
    distinct, places, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    if 1 < len(distinct) < len(rows):
        steps = [np.diff(np.unique(column)).min(initial=np.inf) for column in distinct.T]
        scaled = (distinct - distinct[0]) / steps
        repeated = scaled[counts > 1]
        distances = KDTree(scaled).query(repeated[:: -(-len(repeated) // MOST_COMPARED)], k=2, p=np.inf)[0]
        if np.median(distances[:, 1]) > NEIGHBOURING_STEPS:
            return distinct, places.reshape(-1)
    return rows, np.arange(len(rows))


def _split(rows: np.ndarray, test_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Each row's part."""
    parts = np.full(len(rows), "train", dtype=object)
    if len(rows) > 1:
        parts[held_out(rows, test_fraction, rng)] = "test"
        others = np.flatnonzero(parts == "train")
        share = min(VALIDATION_SHARE, MOST_VALIDATION_ROWS / len(others))
        parts[others[held_out(rows[others], share, rng)]] = "val"
    return parts


def _resolution(name: str, values: np.ndarray) -> float:
    """The step to which a column is rounded. One that has no density is refused."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        raise InputError(f"The column '{name}' is constant, so it has no density. {REMEDY}")
    if len(distinct) <= min(MOST_NUMBERED_CLASSES, len(values) // 5):
        raise InputError(
            f"The column '{name}' is discrete, with {len(distinct)} distinct values, so it has no density. {REMEDY}"
        )
    for place in np.flatnonzero(counts >= max(ATOM_SHARE * len(values), ATOM_ROWS)):
        beside = np.r_[counts[max(place - 2, 0) : place], counts[place + 1 : place + 3]]
        if counts[place] >= ATOM_EXCESS * np.median(beside):
            raise InputError(
                f"The column '{name}' is partly discrete: {counts[place] / len(values):.0%} of its rows are "
                f"{distinct[place]:g}, so it has no density. Empty those cells, or name the other columns in "
                "data.inputs."
            )
    # The gap beside a typical row, since a few values may have more digits than the others.
    gaps = np.diff(distinct)
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    is_rounded = (counts[counts > 1].sum()) > len(values) / 2
    return float(np.median(np.repeat(nearest, counts)) if is_rounded else gaps.min())


def _check_independent(columns: list[str], rows: np.ndarray, resolution: np.ndarray) -> None:
    """The rows must not lie in a hyperplane, not even but for their rounding."""
    deviations = rows.std(0)
    triangle = np.asarray(np.linalg.qr((rows - rows.mean(0)) / deviations / len(rows) ** 0.5, mode="r"))
    rounding = (resolution / deviations) ** 2 / 12
    for index in range(1, len(columns)):
        weights = np.linalg.solve(triangle[:index, :index], triangle[:index, index])
        explicable = ROUNDING_SLACK * (rounding[index] + weights**2 @ rounding[:index]) + ROUND_OFF
        if triangle[index, index] ** 2 <= explicable:
            sources = [
                f"'{columns[other]}'" for other in np.flatnonzero(abs(weights) > 0.01 * abs(weights).max())
            ]
            relation = "duplicates" if len(sources) == 1 else "is a weighted sum of"
            raise InputError(
                f"The column '{columns[index]}' {relation} {enumerated(sources)}, up to units and rounding, so "
                f"together they have no density. {REMEDY}"
            )
