"""From an optimum to its table of estimates, with their errors, intervals and warnings."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from relode.errors import enumerated
from relode.figures.estimates import Profile, correlation_figure, profile_figure
from relode.figures.style import Figures
from relode.identification.mechanistic import findings
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.profiles import Derived, Profiles
from relode.identification.mechanistic.tables import COLUMNS, CORRELATIONS, DERIVED, PARAMETERS
from relode.identification.mechanistic.uncertainty import Uncertainty, errors_of
from relode.models.refinement import Metrics

MOST_CORRELATED = 20  # unknowns, past which their correlations are in the table alone
MOST_PROFILES = 12  # that are drawn


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """Plain data. In `columns` an error is NaN where the data do not determine it, and an open end is the bound."""

    columns: dict[str, Any]
    derived: dict[str, Derived]
    names: list[str]
    correlations: np.ndarray
    profiles: list[Profile]

    def metrics(self) -> Metrics:
        cells: Metrics = {}
        for row, name in enumerate(self.columns["parameter"]):
            cells |= {
                key.format(name): self.columns[x][row] for x, key in COLUMNS.items() if x in self.columns
            }
        for name, derived in self.derived.items():
            low, high = derived.ends
            error = derived.error if derived.is_regular else (high - low) / (2 * derived.quantile)
            values = {"estimate": derived.value, "standard_error": error, "low": low, "high": high}
            cells |= {DERIVED[heading].format(name): value for heading, value in values.items()}
        if len(self.names) <= MOST_CORRELATED:
            for a, b in zip(*np.triu_indices(len(self.names), 1), strict=True):
                cells[f"correlation/{self.names[a]}/{self.names[b]}"] = self.correlations[a, b]
        return {key: float(value) for key, value in cells.items() if math.isfinite(value)}

    def tables(self) -> dict[str, dict[str, Any]]:
        return {
            PARAMETERS: self.columns,
            CORRELATIONS: {"": self.names} | dict(zip(self.names, self.correlations, strict=True)),
        }

    def figures(self) -> Figures:
        figures: Figures = {}
        if len(self.names) > 1:
            figures["correlations"] = correlation_figure(self.names, self.correlations)
        if self.profiles:
            figures["profiles"] = profile_figure(self.profiles, len(self.columns["parameter"]))
        return figures


class Inference:
    """At the `points`. Their intervals are the linear model's, unless `profiles.trace` is called."""

    def __init__(self, problem: Problem, points: np.ndarray, guess: np.ndarray) -> None:
        self.problem, self.points, self.uncertainty = problem, points, Uncertainty(problem, points)
        self.profiles = Profiles(problem, points, self.uncertainty, guess)
        self.rows = dict(self._rows())  # each estimate's record, and its position

    def estimates(self, derived: Mapping[str, int]) -> Estimates:
        """`derived` has the position of each quantity of shared unknowns among what the simulator observes."""
        uncertainty, parameters = self.uncertainty, self.problem.parameters
        slopes = np.where(uncertainty.is_determined, parameters.slopes(self.points), np.nan)
        columns = {
            "estimate": parameters.values(self.points),
            "standard_error": slopes * errors_of(uncertainty.classical),
        }
        if uncertainty.is_widened:
            columns["robust_error"] = columns["standard_error"] * uncertainty.widening
        for side, (name, bound) in enumerate({"low": parameters.low, "high": parameters.high}.items()):
            ends = self.profiles.ends[..., side]
            columns[name] = np.where(ends == parameters.bounds[side], bound, parameters.values(ends))
        places = tuple(np.array(list(self.rows.values()), int).reshape(-1, 2).T)
        return Estimates(
            columns={"parameter": list(self.rows)}
            | {name: values[places] for name, values in columns.items()},
            derived=self.profiles.derived(derived),
            names=[name for name in parameters.names if name],
            correlations=uncertainty.correlations()[np.ix_(parameters.is_named, parameters.is_named)],
            profiles=list(self._curves()),
        )

    def warnings(self) -> dict[str, list[str]]:
        """By the start of their keys among the metrics."""
        doubts = [*findings.about_unknowns(self.problem, self.points, self.uncertainty, self.rows)]
        if self.profiles.better is not None and not self.problem.parameters.has_weights:
            doubts.append(
                "The profiles met a better fit, so these estimates are not the optimum. Allow more steps or time."
            )
        if skipped := [name for name, place in self.rows.items() if self.profiles.is_skipped[place].any()]:
            doubts.append(
                f"The profiles of {enumerated(skipped)} would take too long, or cannot be followed to their ends. Those "
                "ends are about two standard errors away, or as far as the profile came."
            )
        return {"estimates": doubts, "residuals": [*findings.about_residuals(self.problem, self.uncertainty)]}

    def _rows(self) -> Iterator[tuple[str, tuple[int, int]]]:
        labels = [record.label for record in self.problem.records]
        for index, parameter in enumerate(self.problem.parameters.each):
            if parameter.name is None:
                continue
            if parameter.scope == "shared" or (parameter.scope == "start" and len(labels) == 1):
                yield parameter.name, (0, index)
            else:
                yield from (
                    (f"{parameter.name}/{label}", (record, index)) for record, label in enumerate(labels)
                )

    def _curves(self) -> Iterator[Profile]:
        """Of the shared unknowns, and then record by record."""
        profiles, units = self.profiles, self.problem.parameters.units
        for name, place in sorted(self.rows.items(), key=lambda row: row[1])[:MOST_PROFILES]:
            places = np.r_[self.points[place], profiles.places[place].reshape(-1)]
            heights = np.r_[0, profiles.heights[place].reshape(-1)]
            values, ends = (units[place[1]] * np.sinh(x) for x in (places, profiles.ends[place]))
            yield Profile(name, values[np.isfinite(heights)], heights[np.isfinite(heights)], ends)


def warning_metrics(warnings: Mapping[str, list[str]]) -> Metrics:
    return {f"{key}/warning": " ".join(sentences) for key, sentences in warnings.items() if any(sentences)}
