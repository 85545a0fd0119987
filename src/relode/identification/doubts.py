"""The reasons to distrust rows of a simulation: a mark for each row, and a sentence for each reason."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relode.identification.collinearity import collinear, is_broken
from relode.identification.facts import Facts
from relode.identification.linear_algebra import column_means
from relode.identification.records.record import Record

RANGE_MARGIN = 0.25  # of a training range: so little beyond it is no extrapolation worth a warning
OTHER_UNIT = 20  # times the training's step, or a share of it: hours for days are the nearest two units
LEAST_GAPS = 5  # fewer rows are times that a user asks about, and show no rate of sampling
# In deviations of the outputs. The members' 95 % band then covers a third of the outputs' own.
DISAGREEMENT = 0.15
USELESS = 0.7  # deviations: an error that leaves half of the variance
# The warm-up is not followed if it is missed by this many times the usual error, and by this many deviations.
MISFIT, LEAST_MISFIT = 3.0, 0.05

Warn = Callable[[str], None]


class Doubt(NamedTuple):
    rows: np.ndarray  # of all records, end to end
    mark: str
    sentence: str


def about_relations(facts: Facts, inputs: np.ndarray) -> list[Doubt]:
    if not (rows := is_broken(facts.relations, inputs)).any():
        return []
    sentence = (
        f"The inputs {collinear(facts.relations, facts.inputs, facts.ranges)} moved together in training, but do not "
        "here. The data did not show which of them acts."
    )
    return [Doubt(rows, "input outside training", sentence)]


def about_records(
    facts: Facts, records: Sequence[Record], margin: float, acting: Sequence[int]
) -> list[Doubt]:
    """What shows before any simulation: the `acting` inputs outside their ranges, and another time unit."""
    inputs = np.concatenate([record.inputs for record in records])
    doubts = about_relations(facts, inputs)
    for column in acting:
        name, values, (low, high) = facts.inputs[column], inputs[:, column], facts.ranges[column]
        room = margin * (high - low)
        sentence = (
            f"The input '{name}' runs from {values.min():.4g} to {values.max():.4g}, but only from {low:.4g} to "
            f"{high:.4g} in training. Outside that range the model is untested."
        )
        doubts.append(
            Doubt((values < low - room) | (values > high + room), "input outside training", sentence)
        )
    gaps = np.concatenate([np.diff(record.times) for record in records])
    gap, usual = float(np.median(gaps[gaps > 0])) if (gaps > 0).sum() >= LEAST_GAPS else None, facts.gap
    is_unlike = bool(gap and usual and not 1 / OTHER_UNIT < gap / usual < OTHER_UNIT)
    sentence = f"The rows are {gap or 0:.4g} apart, but {usual or 0:.4g} in training. Are the times in the same unit?"
    doubts.append(Doubt(np.full(len(inputs), is_unlike), "time step unlike training", sentence))
    return doubts


def about_simulation(
    is_outside: np.ndarray, spread: np.ndarray, errors: np.ndarray, is_misfit: np.ndarray
) -> list[Doubt]:
    """`spread` and `errors` are each row's largest, in deviations of the outputs."""
    disagree = spread > DISAGREEMENT
    return [
        Doubt(
            is_outside,
            "state outside training",
            "The state leaves what training saw, so the model is untested.",
        ),
        Doubt(disagree, "members disagree", "The members disagree, so the data do not decide what happens."),
        Doubt(
            (errors > USELESS) & ~disagree & ~is_outside,
            "no better than a constant",
            "So far ahead the model is expected to do little better than a constant.",
        ),
        about_warmup(is_misfit),
    ]


@np.errstate(all="ignore")
def misses_warmup(record: Record, outputs: np.ndarray, std: np.ndarray) -> bool:
    """Whether the record's measurements lie far outside the band, by a share of the `outputs`' motion that matters."""
    squares = (outputs - record.outputs) ** 2
    is_outside = column_means(squares / std**2) > MISFIT**2
    return bool((is_outside & (column_means(squares) > LEAST_MISFIT**2 * outputs.var(0))).any())


def about_warmup(is_misfit: np.ndarray) -> Doubt:
    return Doubt(
        is_misfit,
        "warm-up not followed",
        "The model misses the warm-up rows by far more than its usual error, so the record differs from the "
        "training data. Check the units.",
    )


def marked(doubts: Sequence[Doubt], where: Callable[[int], str], warn: Warn) -> np.ndarray:
    """Each row's marks as text, and a warning for each doubt that has a row."""
    marks, reasons = np.full(len(doubts[0].rows), "", object), dict[str, np.ndarray]()
    for rows, mark, sentence in doubts:
        if rows.any():
            warn(
                f"{sentence} This concerns {rows.sum():,} of {len(rows):,} rows, first in {where(int(rows.argmax()))}."
            )
            reasons[mark] = reasons.get(mark, False) | rows
    for mark, rows in reasons.items():
        marks[rows] += np.where(marks[rows] == "", mark, f"; {mark}").astype(object)
    return marks
