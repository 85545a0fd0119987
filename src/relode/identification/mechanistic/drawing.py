"""The figures of a fit of equations."""

import ast
import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from relode.errors import SolveError
from relode.figures.estimates import Profile, Term, correlation_figure, profile_figure, term_figure
from relode.figures.series import MOST_PANELS, Trace, fit_figure, residual_figure
from relode.figures.style import Figures
from relode.identification.blackbox.evaluation import BAND
from relode.identification.mechanistic.experiments import Experiment
from relode.identification.mechanistic.predicting import warmed
from relode.identification.mechanistic.report import Report
from relode.identification.mechanistic.simulator import drives_of

POINTS = 400  # of a curve, which is simulated between the rows as well
MOST_PROFILES = 12
# Times get a logarithmic axis if half of them lie within this share of their span.
CROWDED = 0.01


def fit_figures(report: Report) -> Figures:
    model, traces = report.model, list(_traces(report))
    count, clock = len(model.outputs), (model.facts.time or "time", model.facts.dated)
    outputs = [_columns(trace, slice(count)) for trace in traces]
    figures: dict[str, Figure] = {
        "fit": fit_figure(outputs, model.outputs, *clock),
        "residuals": residual_figure(outputs, model.outputs, *clock),
    }
    system = report.simulator.compiled.system
    if hidden := [name for name in model.quantities[count:] if not system.is_constant(name)]:
        figures["states"] = fit_figure(
            [_columns(x, slice(count, count + len(hidden))) for x in traces], hidden, *clock
        )
    times = np.concatenate([own.times for own in report.split.train])
    is_logarithmic = times.min() >= 0 and 0 < np.median(times) < CROWDED * times.max()
    for figure in figures.values():
        if len(model.labels) + len(report.split.test) * report.split.whole > len({x.record for x in traces}):
            figure.suptitle(f"Some of the {len(model.labels):,} training records", fontsize="medium")
        for panel in figure.axes if is_logarithmic else ():
            panel.set_xscale("log")
            panel.set_xlim(times[times > 0].min() / 2, 2 * times.max())
    return {**figures, **dict(_terms(report, traces))}


def figures(report: Report) -> Figures:
    found = fit_figures(report)
    names, matrix = report.correlations()
    if len(names) > 1:
        found["correlations"] = correlation_figure(names, matrix)
    if report.rows:
        found["profiles"] = profile_figure(list(_profiles(report)), len(report.rows))
    return found


def _columns(trace: Trace, chosen: slice) -> Trace:
    return Trace(*trace[:3], *(values[:, chosen] for values in trace[3:]))


def _filled(experiment: Experiment, hold: str) -> Experiment:
    """With empty rows between its own."""
    parts = -(-POINTS // len(experiment))
    index, part = np.divmod(np.arange((len(experiment) - 1) * parts + 1), parts)
    filled, shares, drives = experiment[index], part / parts, drives_of(experiment, hold)
    filled.outputs[part > 0], filled.doses[part > 0] = np.nan, np.nan
    gaps = np.diff(experiment.times, append=experiment.times[-1])[index]
    inputs = np.einsum("rd,rdi->ri", shares[:, None] ** np.arange(drives.shape[1]), drives[index])
    kept = (part == 0) | (gaps > 0)
    return dataclasses.replace(filled, times=filled.times + shares * gaps, inputs=inputs)[kept]


def _traces(report: Report) -> Iterator[Trace]:
    start, split = report.simulator.compiled.system.start_time, report.split
    for is_held_out, records in enumerate((split.train, split.test)):
        for number, record in enumerate(records[:MOST_PANELS]):
            assert isinstance(record, Experiment)
            # A fit at the edge of what can be solved may fail on other steps. Its warnings say so.
            started = record.started_at(start)
            for own in (_filled(started, report.model.hold), started):
                end = record.times[split.warmups[number] - 1] if is_held_out else -np.inf
                first = int(np.searchsorted(own.times, end, "right"))
                with contextlib.suppress(SolveError):
                    _, values, deviations = report.simulated([warmed(own, first)], bool(is_held_out))
                    data = np.full(values.shape, np.nan)
                    data[:, : own.outputs.shape[1]] = own.outputs
                    trace = Trace(record.name, bool(is_held_out), own.times, data, values, BAND * deviations)
                    yield trace.rows(slice(0 if split.whole else first, None))
                    break


def _terms(report: Report, traces: list[Trace]) -> Iterator[tuple[str, Figure]]:
    values, widths = (np.concatenate([x[part] for x in traces if not x.held_out]) for part in (4, 5))
    first = len(report.model.quantities)
    for number, (call, statement) in enumerate(report.simulator.compiled.system.nets, start=1):
        names, last = [ast.unparse(node) for node in call.args], first + len(call.args)
        title = f"net({', '.join(names)}) in line {statement.line}"
        yield (
            f"net{number}",
            term_figure(Term(title, names, values[:, first:last], values[:, last], widths[:, last])),
        )
        first = last + 1


def _profiles(report: Report) -> Iterator[Profile]:
    """Of the shared unknowns, and then record by record."""
    coordinates, profiles = report.simulator.coordinates, report.profiles
    for name, place in sorted(report.rows.items(), key=lambda row: row[1])[:MOST_PROFILES]:
        places = np.r_[report.points[place], profiles.places[place].reshape(-1)]
        heights = np.r_[0, profiles.heights[place].reshape(-1)]
        values, ends = (coordinates.units[place[1]] * np.sinh(x) for x in (places, profiles.ends[place]))
        yield Profile(name, values[np.isfinite(heights)], heights[np.isfinite(heights)], ends)
