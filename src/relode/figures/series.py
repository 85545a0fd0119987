"""Measured series against their simulation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from relode.figures.style import colour, legend, panels, plain

MOST_POINTS, MOST_PANELS = 3000, 12
DATA = "0.25"
UNITS = ((" days", 86400), (" h", 3600), (" min", 60), (" s", 1))


class Trace(NamedTuple):
    """A stretch of a record that is simulated in one go. All but `times` are (rows, outputs).

    Where `sides` is -1 or 1, the data are a limit that the measurement is below or above.
    """

    record: str
    held_out: bool
    times: np.ndarray
    data: np.ndarray
    simulated: np.ndarray
    band: np.ndarray
    sides: np.ndarray | None = None

    @property
    def style(self) -> dict[str, Any]:
        label = "simulation of held-out rows" if self.held_out else "simulation of training rows"
        return {"color": colour(int(self.held_out)), "label": label}

    def rows(self, chosen: slice) -> "Trace":
        return self._replace(
            times=self.times[chosen],
            data=self.data[chosen],
            simulated=self.simulated[chosen],
            band=self.band[chosen],
            sides=None if self.sides is None else self.sides[chosen],
        )

    def on_side(self, column: int, side: int) -> np.ndarray:
        """The data of that side, and NaN for the others. Side 0 is the plain measurements."""
        return np.where(
            (0 if self.sides is None else self.sides[:, column]) == side, self.data[:, column], np.nan
        )


def _shown(traces: Sequence[Trace], outputs: int) -> dict[str, list[Trace]]:
    """The last records, among which are the held-out ones; of a long one, the rows around the split."""
    records: dict[str, list[Trace]] = {}
    for trace in traces:
        records.setdefault(trace.record, []).append(trace)
    held_out = [name for name in records if records[name][-1].held_out]
    room = max(MOST_PANELS // outputs, 1)
    tested = held_out[: max(room // 2, room - len(records) + len(held_out))]
    names = [name for name in records if name not in held_out][: room - len(tested)] + tested
    return {name: records[name] for name in names}


def _over_time(
    traces: Sequence[Trace], outputs: Sequence[str], time: str, dated: bool, draw: Callable[..., None]
) -> Figure:
    count = min(len(outputs), MOST_PANELS)
    records = _shown(traces, count)
    across = 1 if len(records) == 1 else min(len(records), 3) if count == 1 else min(count, 3)
    down = -(-len(records) * count // across)
    figure, axes = panels(down, across, size=(10, 3.4 if count == 1 else 2.6) if across == 1 else (3.8, 2.5))
    for index, (name, own) in enumerate(records.items()):
        rows = sum(len(trace.times) for trace in own)
        measured = sum(int((~np.isnan(trace.data)).any(1).sum()) for trace in own) or 1
        stride, size = -(-rows * count // (30 * MOST_POINTS)), float(np.clip(60 / measured**0.5, 1, 4.5))
        for column, panel in enumerate(axes[index * count : (index + 1) * count]):
            for trace in own:
                few = trace.rows(slice(None, None, stride))
                times = (1e6 * few.times).astype("datetime64[us]") if dated else few.times
                draw(panel, few, times, column, size, outputs[column])
                if trace.held_out and trace is not own[0]:
                    panel.axvline(times[0], color="0.5", linestyle="--", linewidth=1, label="split")
            if dated:
                panel.xaxis.set_major_formatter(ConciseDateFormatter(panel.xaxis.get_major_locator()))
            else:
                panel.locator_params("x", steps=[1, 2, 5, 10])
            panel.set_xlabel(f"time (column {time})" if time.isdigit() else plain(time))
            if len(records) > 1:
                panel.set_title(plain(name), fontsize="medium")
    for panel in axes[len(records) * count :]:
        panel.remove()
    every = len({trace.record for trace in traces})
    if len(records) < every or count < len(outputs):
        figure.suptitle(
            f"{len(records)} of {every} records, {count} of {len(outputs)} outputs", fontsize="medium"
        )
    legend(figure, columns=5 if across != 2 else 3)
    return figure


def fit_figure(traces: Sequence[Trace], outputs: Sequence[str], time: str, dated: bool) -> Figure:
    measured = np.concatenate([trace.data for trace in traces])
    low, high = np.fmin.reduce(measured), np.fmax.reduce(measured)

    def draw(panel: Any, trace: Trace, times: np.ndarray, column: int, size: float, name: str) -> None:
        middle, band = trace.simulated[:, column], trace.band[:, column]
        panel.fill_between(times, middle - band, middle + band, color="0.85", linewidth=0, label="95 % band")
        if not np.isnan(high[column]):
            panel.plot(
                times,
                trace.on_side(column, 0),
                "o",
                color=DATA,
                markersize=size,
                mew=0,
                label="data",
                zorder=3,
            )
        for side, marker, label in ((-1, "v", "below this limit"), (1, "^", "above this limit")):
            if not np.isnan(limits := trace.on_side(column, side)).all():
                panel.plot(
                    times, limits, marker, color=DATA, mfc="none", markersize=size + 1, label=label, zorder=3
                )
        panel.plot(times, middle, linewidth=max(size / 3, 0.8), **trace.style)
        panel.set_ylabel(plain(name))

    figure = _over_time(traces, outputs, time, dated, draw)
    # A simulation that runs away must not flatten the data.
    for index, panel in enumerate(figure.axes):
        column, (bottom, top) = index % min(len(outputs), MOST_PANELS), panel.get_ylim()
        if (room := high[column] - low[column]) > 0:
            panel.set_ylim(max(bottom, low[column] - room), min(top, high[column] + room))
    return figure


def residual_figure(traces: Sequence[Trace], outputs: Sequence[str], time: str, dated: bool) -> Figure:
    def draw(panel: Any, trace: Trace, times: np.ndarray, column: int, size: float, name: str) -> None:
        band, residuals = trace.band[:, column], trace.on_side(column, 0) - trace.simulated[:, column]
        panel.fill_between(times, -band, band, color="0.85", linewidth=0, label="95 % band")
        panel.axhline(0, color=DATA, linewidth=0.6)
        panel.plot(times, residuals, "o", markersize=size, mew=0, **trace.style)
        panel.set_ylabel(f"{plain(name)}: data − simulation")

    return _over_time(traces, outputs, time, dated, draw)


def phase_figure(traces: Sequence[Trace], outputs: Sequence[str], delay: float, dated: bool) -> Figure:
    """The first two outputs against each other; a single one against itself about `delay` later."""
    figure, (panel,) = panels(size=(6.4, 5.4))
    shown = [trace for own in _shown(traces, 1).values() for trace in own]
    gaps = np.concatenate([np.diff(trace.times) for trace in shown])
    delay = max(delay, np.median(gaps) if len(gaps) else 0)
    unit, seconds = next((own for own in UNITS if own[1] <= delay), UNITS[-1]) if dated else ("", 1)
    delay = seconds * float(f"{delay / seconds:.2g}")

    def plane(times: np.ndarray, values: np.ndarray) -> np.ndarray:
        if len(outputs) > 1:
            return values[:, :2].T
        if not (known := ~np.isnan(values[:, 0])).any():
            return np.full((2, 1), np.nan)
        return np.stack(
            [values[:, 0], np.interp(times + delay, times[known], values[known, 0], right=np.nan)]
        )

    for trace in shown:
        few = trace.rows(
            slice(max(MOST_POINTS // len(shown), int(30 * delay / max(np.median(gaps), 1e-300))))
        )
        size = float(np.clip(60 / (len(shown) * len(few.times)) ** 0.5, 1.5, 4.5))
        panel.plot(
            *plane(few.times, few.data), "o", color=DATA, markersize=size, mew=0, label="data", zorder=3
        )
        panel.plot(*plane(few.times, few.simulated), linewidth=size / 3, **trace.style)
    panel.set_xlabel(plain(outputs[0]))
    panel.set_ylabel(
        plain(outputs[1]) if len(outputs) > 1 else f"{plain(outputs[0])}, {delay / seconds:g}{unit} later"
    )
    legend(figure, columns=2)
    return figure
