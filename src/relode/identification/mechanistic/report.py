"""What a fit of equations reports: its estimates with their errors and intervals, its scores, and its doubts."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from relode.errors import SolveError, enumerated
from relode.identification.blackbox.evaluation import BAND, rms
from relode.identification.mechanistic import checks, findings
from relode.identification.mechanistic.experiments import Experiment
from relode.identification.mechanistic.forecast import bands, forecast
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.predicting import warmed
from relode.identification.mechanistic.profiles import Profiles, profiles_of
from relode.identification.mechanistic.search import Search
from relode.identification.mechanistic.simulator import Simulator
from relode.identification.mechanistic.tables import COLUMNS
from relode.identification.mechanistic.uncertainty import Uncertainty
from relode.identification.records.splits import Split
from relode.models.refinement import Metrics

BETTER_FIT = 0.05  # in variances of the noise: a smaller gain moves no estimate by a quarter of its error
MOST_CORRELATED = 20  # unknowns, past which their correlations are in the table alone


class Report:
    def __init__(
        self,
        model: EquationModel,
        simulator: Simulator,
        uncertainty: Uncertainty,
        search: Search | None,
        split: Split,
        notes: list[str],
    ) -> None:
        self.model, self.simulator, self.uncertainty, self.search = model, simulator, uncertainty, search
        self.split, self.notes, self.estimates = split, notes, model.estimates()
        self.points, compiled = self.estimates.points, simulator.compiled
        self.rows: dict[str, tuple[int, int]] = {}  # each estimate's record, and its position
        for index, name in enumerate(compiled.names):
            is_single = index < compiled.shared or (
                len(model.labels) == 1 and name not in compiled.system.unknowns
            )
            for record, label in enumerate([""] if is_single else model.labels) if name else ():
                self.rows[f"{name}/{label}" if label else str(name)] = record, index
        self.scores = self._scores()

    @cached_property
    def profiles(self) -> Profiles:
        profiles = profiles_of(self.simulator, self.points, self.uncertainty)
        if profiles.gain > BETTER_FIT and not self.simulator.compiled.nets:
            self.notes.append(
                "Warning: the profiles met a better fit, so these estimates are not the optimum. Try other guesses, or "
                "another seed."
            )
        if skipped := [name for name, place in self.rows.items() if profiles.is_skipped[place].any()]:
            self.notes.append(
                f"The profiles of {enumerated(skipped)} would take too long. Their intervals are the estimate "
                "plus or minus about two standard errors."
            )
        return profiles

    def parameters(self) -> dict[str, Any]:
        """Columns. An error is NaN where the data do not determine it, and an interval's open end is the bound."""
        own, coordinates = self.uncertainty, self.simulator.coordinates
        places = tuple(np.array(list(self.rows.values()), int).reshape(-1, 2).T)
        slopes = np.where(own.is_determined, coordinates.slopes(self.points), np.nan)
        columns = {
            "estimate": coordinates.values(self.points),
            "standard_error": slopes * own.errors(own.classical),
        }
        if own.is_widened:
            columns["robust_error"] = columns["standard_error"] * own.widening
        for side, (name, bound) in enumerate({"low": coordinates.low, "high": coordinates.high}.items()):
            ends = self.profiles.ends[..., side]
            columns[name] = np.where(ends == coordinates.bounds[side], bound, coordinates.values(ends))
        return {"parameter": list(self.rows)} | {name: values[places] for name, values in columns.items()}

    def correlations(self) -> tuple[list[str], np.ndarray]:
        is_named = self.simulator.coordinates.is_named
        return list(filter(None, self.simulator.compiled.names)), self.uncertainty.correlations()[is_named][
            :, is_named
        ]

    def metrics(self) -> Metrics:
        columns, metrics = self.parameters(), Metrics()
        for row, name in enumerate(columns.pop("parameter")):
            cells = {COLUMNS[heading].format(name): float(values[row]) for heading, values in columns.items()}
            metrics |= {key: value for key, value in cells.items() if math.isfinite(value)}
        names, matrix = self.correlations()
        for a, b in zip(*np.triu_indices(len(names) * (len(names) <= MOST_CORRELATED), 1), strict=True):
            metrics[f"correlation/{names[a]}/{names[b]}"] = float(matrix[a, b])
        return metrics | self.scores

    def tables(self) -> dict[str, dict[str, Any]]:
        names, matrix = self.correlations()
        correlations = {"": names} | dict(zip(names, matrix, strict=True))
        return {"parameters.csv": self.parameters(), "correlations.csv": correlations} if names else {}

    def simulated(
        self, experiments: list[Experiment], is_held_out: bool
    ) -> tuple[Simulator, np.ndarray, np.ndarray]:
        """Training records, or the split's test records with only their warm-up's measurements."""
        simulator = self.model.simulator(experiments)
        if is_held_out and self.split.whole:
            return simulator, *forecast(simulator, self.estimates, [None] * len(experiments), [])
        labels = {label: index for index, label in enumerate(self.model.labels)}
        own = [labels[experiment.label] for experiment in experiments]
        estimates = self.estimates._replace(
            points=self.points[own], covariance=self.estimates.covariance[own]
        )
        return simulator, *bands(simulator, estimates)

    def _scores(self) -> Metrics:
        own, simulator, rows = self.uncertainty, self.simulator, self.simulator.rows
        count, is_measured = len(own.cells.residuals), ~np.isnan(rows.targets)
        values, deviations = bands(simulator, self.estimates)
        fitted = values[:, : len(rows.weights)]
        errors = fitted - np.concatenate([x.outputs for x in simulator.experiments])
        # The likelihood is that of the data themselves, so models with other residuals can be compared too.
        jacobian = ((np.log(rows.weights) - (rows.targets if rows.is_log else 0)) * is_measured)[
            is_measured
        ].sum()
        likelihood = jacobian - count / 2 * (math.log(2 * math.pi * max(own.squares / count, 1e-300)) + 1)
        scores = self._derived(values[0], deviations[0])
        scores |= {"train/rmse": rms(errors), "train/loss": own.squares / count}
        scores |= {"train/sum_of_squares": own.squares, "aic": float(2 * (own.unknowns + 1) - 2 * likelihood)}
        scores |= self._test_scores() if self.split.test else {}
        is_stiff = simulator.run(np.arange(len(self.points)), self.points).endings[:, 3].any()
        kind = self.model.solver["kind"]
        scores |= {"solver": "radau5" if is_stiff else kind.replace("auto", "dopri5"), "backend": "fused"}
        doubts = [*findings.about_unknowns(simulator, self.points, own, self.rows)]
        doubts += findings.about_optima(self.search, self.points, own, simulator) if self.search else ()
        row, output = np.nonzero(is_measured)
        order = np.lexsort((row, output, np.searchsorted(rows.lasts, row, "right")))
        remarks = [*findings.about_readings(simulator, own, self.model.outputs)]
        may_log = not (rows.is_log or remarks or (rows.targets <= 0).any())
        remarks += findings.about_residuals(own, fitted[is_measured][order], may_log)
        warnings = {
            "estimates": doubts,
            "residuals": remarks,
            "refined": checks.about_solver(simulator, self.points, own),
        }
        scores |= {f"{key}/warning": text for key, parts in warnings.items() if (text := " ".join(parts))}
        total = np.nansum(((rows.targets - np.nanmean(rows.targets, 0)) * rows.weights) ** 2)
        stuck = " ".join(checks.about_convergence(simulator, self.points, own)) if self.search else ""
        return scores | {
            "verdict": stuck or findings.verdict(own.squares / max(total, 1e-300), count, self.search)
        }

    def _test_scores(self) -> Metrics:
        test: list[Experiment] = self.split.test  # type: ignore[assignment]
        try:
            simulator, values, deviations = self.simulated([*map(warmed, test, self.split.warmups)], True)
        except SolveError as failure:
            return {"test/warning": f"The held-out rows cannot be simulated. {failure}"}
        count, errors, widths = len(self.model.outputs), [], []
        for own, warmup, last in zip(test, self.split.warmups, simulator.rows.lasts, strict=True):
            rows = slice(last - len(own) + warmup, last)
            errors.append(values[rows, :count] - own.outputs[warmup:])
            widths.append(np.where(np.isnan(own.outputs[warmup:]), np.nan, BAND * deviations[rows, :count]))
        error, width = np.concatenate(errors), np.concatenate(widths)
        scores = {
            "test/rmse": rms(error),
            "test/coverage": float((np.abs(error) <= width)[~np.isnan(width)].mean()),
        }
        each = zip(self.model.outputs, error.T, strict=True) if count > 1 else ()
        return scores | {f"test/rmse/{name}": rms(own) for name, own in each if not np.isnan(own).all()}

    def _derived(self, values: np.ndarray, deviations: np.ndarray) -> Metrics:
        """Quantities of shared unknowns alone, from their values in any row."""
        system, found = self.simulator.compiled.system, Metrics()
        own = {name for name, unknown in system.unknowns.items() if unknown.is_per_record}
        for name, value, deviation in zip(self.model.quantities, values, deviations, strict=False):
            if (
                system.is_constant(name)
                and not system.sources([name]) & own
                and math.isfinite(value + deviation)
            ):
                found |= {f"derived/{name}": float(value), f"derived_error/{name}": float(deviation)}
        return found
