"""The figures of the curves of fitted equations."""

import ast
import contextlib
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from relode.errors import SolveError
from relode.figures.estimates import Term, term_figure
from relode.figures.series import MOST_PANELS, Trace, fit_figure, residual_figure
from relode.figures.style import Figures
from relode.identification.mechanistic.forecast import Bands, bands, fitted_to_warmups
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.identification.model import BAND
from relode.identification.records.record import Record
from relode.identification.records.splits import Split

POINTS = 400  # of a curve, which is simulated between the rows as well
# Times get a logarithmic axis if half of them lie within this share of their span.
CROWDED = 0.01


def simulated(model: EquationModel, problem: Problem[KernelSimulator], are_new: bool) -> Bands:
    """Of the split's records: training records as they were fitted, or new ones from their warm-ups."""
    if are_new:
        known = [None] * len(problem.records)
        return bands(problem, fitted_to_warmups(problem, model.fitted(), known, [], lambda doubt: None))
    labels = {label: index for index, label in enumerate(model.labels)}
    return bands(problem, model.fitted().take([labels[record.label] for record in problem.records]))


def curve_figures(model: EquationModel, split: Split) -> Figures:
    traces, observed = list(_traces(model, split)), model.compiled.observed
    clock = model.facts.time or "time", model.facts.dated
    outputs = [_columns(trace, [observed[name] for name in model.outputs]) for trace in traces]
    figures: dict[str, Figure] = {
        "fit": fit_figure(outputs, model.outputs, *clock),
        "residuals": residual_figure(outputs, model.outputs, *clock),
    }
    if hidden := [
        name for name in observed if name not in model.outputs and not model.system.is_constant(name)
    ]:
        places = [observed[name] for name in hidden]
        figures["states"] = fit_figure([_columns(trace, places) for trace in traces], hidden, *clock)
    times = np.concatenate([record.times for record in split.train])
    is_logarithmic = times.min() >= 0 and 0 < np.median(times) < CROWDED * times.max()
    records = len(model.labels) + (len(split.test) if split.whole else 0)
    for figure in figures.values():
        if records > len({trace.record for trace in traces}):
            figure.suptitle(f"Some of the {len(model.labels):,} training records", fontsize="medium")
        for panel in figure.axes if is_logarithmic else ():
            panel.set_xscale("log")
            panel.set_xlim(times[times > 0].min() / 2, 2 * times.max())
    return {**figures, **dict(_terms(model, traces))}


def _columns(trace: Trace, chosen: list[int]) -> Trace:
    return trace._replace(
        data=trace.data[:, chosen],
        simulated=trace.simulated[:, chosen],
        band=trace.band[:, chosen],
        sides=None if trace.sides is None else trace.sides[:, chosen],
    )


def _between(record: Record, start: float | None) -> np.ndarray:
    """Times that divide each interval alike."""
    times = np.unique(np.append(record.times, record.times[0] if start is None else start))
    parts = -(-POINTS // len(times))
    return (times[:-1, None] + np.diff(times)[:, None] * np.arange(1, parts) / parts).reshape(-1)


def _traces(model: EquationModel, split: Split) -> Iterator[Trace]:
    for is_held_out, records in ((False, split.train), (True, split.test)):
        for number, record in enumerate(records[:MOST_PANELS]):
            warmup = split.warmups[number] if is_held_out else 0
            # A fit at the edge of what can be solved may fail on other steps. Its warnings say so.
            for more_times in ([_between(record, model.system.start_time)], None):
                with contextlib.suppress(SolveError):
                    problem = model.problem([record.with_warmup(warmup)], more_times)
                    found, rows = (
                        simulated(model, problem, is_held_out and split.whole),
                        problem.simulator.positions,
                    )
                    data, sides = np.full(found.values.shape, np.nan), np.zeros(found.values.shape, int)
                    data[rows, : len(model.outputs)], sides[rows, : len(model.outputs)] = (
                        record.outputs,
                        record.sides,
                    )
                    times = problem.simulator.rows.times
                    trace = Trace(
                        record.name, is_held_out, times, data, found.values, BAND * found.deviations, sides
                    )
                    yield trace.rows(slice(rows[warmup - 1] + 1 if warmup and not split.whole else 0, None))
                    break


def _terms(model: EquationModel, traces: list[Trace]) -> Iterator[tuple[str, Figure]]:
    training, first = [trace for trace in traces if not trace.held_out], model.compiled.first_term
    values, widths = (
        np.concatenate([x.simulated for x in training]),
        np.concatenate([x.band for x in training]),
    )
    for number, (call, statement) in enumerate(model.system.nets, start=1):
        names, last = [ast.unparse(node) for node in call.args], first + len(call.args)
        title = f"net({', '.join(names)}) in line {statement.line}"
        yield (
            f"net{number}",
            term_figure(Term(title, names, values[:, first:last], values[:, last], widths[:, last])),
        )
        first = last + 1
