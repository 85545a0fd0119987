"""Records simulated by an ensemble, in the data's units, with the band and the rows that are not to be trusted."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from relode.errors import SolveError
from relode.identification.blackbox.band import Paths
from relode.identification.blackbox.ensemble import Ensemble
from relode.identification.blackbox.member import Forecasts
from relode.identification.doubts import LEAST_MISFIT, MISFIT, Warn, about_records, about_simulation, marked
from relode.identification.facts import Facts
from relode.identification.linear_algebra import column_means
from relode.identification.model import Simulation
from relode.identification.records.outliers import without_outliers
from relode.identification.records.record import Record, where_among
from relode.models.predictors import FAR
from relode.optim.least_squares.shooting import Track, Tracks

# The state is fitted afresh after a gap of more steps than this, and more usual gaps: no simulation stays true.
LONGEST_GAP, LONGEST_PAUSE = 256, 16
LEAST_READINGS = 3  # after a dead time, for the state to be fitted to them alone


def stretches(times: np.ndarray, step: float, usual: float) -> list[slice]:
    """The rows between gaps that are long beside both the solver's `step` and the `usual` gap."""
    cuts = np.flatnonzero(np.diff(times) > max(LONGEST_GAP * step, LONGEST_PAUSE * usual)) + 1
    return [slice(first, last) for first, last in pairwise([0, *cuts.tolist(), len(times)])]


def shown(ensemble: Ensemble, paths: Paths, tracks: Tracks) -> Simulation:
    outputs = ensemble.units.outputs(paths.outputs)
    return Simulation(outputs, ensemble.units.deviations(ensemble.errors(paths, tracks), outputs))


def run(
    ensemble: Ensemble, tracks: Sequence[Track], warmups: Sequence[int], warn: Warn, dead_time: float
) -> Paths:
    """Tracks that all have a warm-up, or none. What acts within `dead_time` of a track's start is unknown."""
    like = ensemble.members[0].centre
    if warmups[0]:
        pieces = [
            x for own in zip(tracks, warmups, strict=True) for x in _pieces(*own, ensemble.step, dead_time)
        ]
        return ensemble.forecast(Forecasts([x for x, _ in pieces], [rows for _, rows in pieces], like), warn)
    levels, places = np.unique([track.drive[0, 0] for track in tracks], axis=0, return_inverse=True)
    found = [ensemble.rests(inputs, warn) for inputs in levels]
    if not all(own[ensemble.central(own)].is_stable for own in found):
        warn("The simulation starts from a rest that is not stable, so the least disturbance changes it.")
    members = [member for member in ensemble.members if all(member in own for own in found)]
    starts = {x: like.new_tensor(np.array([found[i][x].state for i in places.ravel()])) for x in members}
    return ensemble.simulate(Tracks(tracks, like), starts, warn)


def forecast(
    ensemble: Ensemble, facts: Facts, records: Sequence[Record], warmups: Sequence[int], warn: Warn
) -> list[Simulation]:
    """Each record from the state that its first `warmups` rows show, or with none from rest."""
    if min(warmups) == 0 < max(warmups):
        found: dict[int, Simulation] = {}
        for is_warm in (False, True):
            own = [index for index, rows in enumerate(warmups) if bool(rows) == is_warm]
            chosen = [records[i] for i in own], [warmups[i] for i in own]
            found |= zip(own, forecast(ensemble, facts, *chosen, warn), strict=True)
        return [found[index] for index in range(len(records))]
    units, sizes = ensemble.units, np.array([len(record) for record in records])
    records = [_warmed(record, rows, facts, warn) for record, rows in zip(records, warmups, strict=True)]
    tracks = Tracks(
        [units.track(x.times, x.outputs, x.inputs, facts.holds) for x in records], ensemble.members[0].centre
    )
    for name, is_far in zip(
        facts.outputs, (np.abs(tracks.outputs) > FAR).any(0) & (not units.basis), strict=False
    ):
        if is_far:
            warn(
                f"In the warm-up, '{name}' lies over {FAR} deviations from its training mean. Check the units."
            )

    doubts = about_records(facts, records, ensemble.margin, units.acting)
    try:
        paths = run(ensemble, tracks.each, warmups, warn, max(units.delays or [0]) / units.time)
    except SolveError as error:
        error.args = (" ".join([str(error), *(doubt.sentence for doubt in doubts if doubt.rows.any())]),)
        raise
    misses = np.split(paths.outputs.clip(*tracks.limits) - tracks.outputs, tracks.firsts[1:])
    usual = ensemble.warmup_error
    missed = np.array([np.nan_to_num(column_means(own**2)) for own in misses]).repeat(sizes, 0)
    is_misfit = (missed > np.maximum(MISFIT * usual, LEAST_MISFIT) ** 2).any(1)
    if units.basis:  # the outputs may no longer repeat each other as they did
        left = np.array([column_means(units.left_out(own.outputs).reshape(-1, 1) ** 2)[0] for own in records])
        is_misfit |= (left > max(MISFIT**2 * np.mean(np.square(units.rest or 0)), LEAST_MISFIT**2)).repeat(
            sizes
        )
    errors = ensemble.errors(paths, tracks, more_noise=np.maximum(missed - usual**2, 0))
    is_outside = paths.holes | ((paths.excess > ensemble.margin) & (ensemble.form != "module"))
    doubts += about_simulation(is_outside, paths.spread.max(1), errors.min(1), is_misfit)
    # The warm-up's rows are fitted, so a doubt about them alone would show as a misfit.
    is_free = np.arange(len(tracks)) >= (
        tracks.firsts + np.minimum(warmups, sizes) * (sizes > warmups)
    ).repeat(sizes)
    doubts = [doubt._replace(rows=doubt.rows & is_free) for doubt in doubts]
    outputs, marks = units.outputs(paths.outputs), marked(doubts, where_among(records), warn)
    parts = (np.split(x, tracks.firsts[1:]) for x in (outputs, units.deviations(errors, outputs), marks))
    return [*map(Simulation, *parts)]


def about_warmups(records: Sequence[Record], warmups: Sequence[int], outputs: Sequence[str]) -> list[str]:
    notes, cold = [], [record.name for record, rows in zip(records, warmups, strict=True) if not rows]
    if cold:
        notes.append(
            f"{len(cold)} record(s), first {cold[0]}, hold no value of {', '.join(outputs[:5])}, and start from the "
            "rest under their first inputs."
        )
    free = sum(map(len, records)) - sum(warmups)
    if not free:
        notes.append(
            "All rows were warm-up: these are fitted values, not a forecast. Set warmup=ROWS to fewer, or add rows "
            "with empty outputs."
        )
    elif sum(warmups):
        notes.append(
            f"{sum(warmups):,} row(s) are warm-up, with fitted values; {free:,} are simulated freely."
        )
    return notes


def _warmed(record: Record, rows: int, facts: Facts, warn: Warn) -> Record:
    """Without the outputs after the warm-up, and without its wild readings."""
    early, notes = record[:rows], list[str]()
    if facts.outliers:
        (early,) = without_outliers([early], facts.outputs, notes)
    for note in notes:
        warn(note)
    return replace(
        record, outputs=np.pad(early.outputs, ((0, len(record) - rows), (0, 0)), constant_values=np.nan)
    )


def _pieces(track: Track, warmup: int, step: float, dead_time: float) -> list[tuple[Track, int]]:
    """The track cut at the long gaps between its warm-up's measurements, and each piece's warm-up."""
    early = track[:warmup]
    usual = float(np.median(np.diff(early.times))) if warmup > 1 else 0
    firsts = [rows.start for rows in stretches(early.times, step, usual) if len(early[rows].measured)]
    known = int(np.searchsorted(early.times, early.times[0] + 0.999 * dead_time))
    if len(firsts) == 1 and len(early[:known].measured) and len(early[known:].measured) >= LEAST_READINGS:
        firsts.append(known)
    return [
        (track[first:last], int(early[first:last].measured[-1]) + 1)
        for first, last in pairwise([0, *firsts[1:], len(track)])
    ]
