"""The stretches that train, the sample on which choices are made, and its rows that validate."""

from itertools import cycle
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relode.identification.blackbox.forecasting import stretches
from relode.identification.blackbox.member import Forecasts
from relode.identification.blackbox.scales import HORIZON, TimeScale
from relode.identification.records.splits import Split, warmup_rows
from relode.optim.least_squares.shooting import Track, Tracks

BLOCKS = 5  # of a record, of which any but the first may validate
SHORT_WARMUP = 20  # rows, as users give them. Every other forecast starts from no more.
FORECASTS = 6  # that start within a block, so that each horizon is tried from several states


def training_rows(track: Track, scale: TimeScale, dead_time: float) -> list[slice]:
    """Those between long gaps. At first the inputs that act are unknown, so a long track begins after the dead time."""
    first = int(np.searchsorted(track.times, track.times[0] + 0.999 * dead_time))
    first *= 2 * len(track[first:].measured) > len(track.measured)
    pieces = (slice(max(x.start, first), x.stop) for x in stretches(track.times, scale.step, 1 / scale.rows))
    return [rows for rows in pieces if len(track[rows].measured)]


def tested_in_stretches(split: Split, scale: TimeScale, unit: float) -> Split:
    """Held-out rows after a long gap give a warm-up of their own. `unit` is the time unit of `scale`."""
    test, warmups = [], []
    for record, warmup in zip(split.test, split.warmups, strict=True):
        for rows in stretches(record.times / unit, scale.step, 1 / scale.rows):
            if len(measured := (piece := record[rows]).measured):
                own = warmup - rows.start if warmup - rows.start > measured[0] else warmup_rows(measured)
                if measured[-1] >= own:
                    test.append(piece)
                    warmups.append(own)
    return split._replace(test=test, warmups=warmups)


class Sample(NamedTuple):
    """The rows on which choices are made: every `stride`-th of some tracks, which are `whole` records or not."""

    tracks: list[Track]
    stride: int
    whole: bool
    are_blocks: bool  # whether tracks are set aside as a whole


def draw_sample(tracks: list[Track], scale: TimeScale, rows: int, whole: bool) -> Sample:
    """About `rows` rows, spread over all the data. Rows far denser than the dynamics are thinned first."""
    total, measured = sum(map(len, tracks)), sum(len(track.measured) for track in tracks)
    if total <= 1.25 * rows:
        return Sample(tracks, 1, whole, whole)
    stride = max(min(-(-total // rows), int(scale.rows * measured / total / 12)), 1)
    thinned = [track[track.measured[0] :].thinned(stride) for track in tracks]
    if 4 * stride * sum(len(track.measured) for track in thinned) < measured:
        stride, thinned = 1, tracks
    if total / stride <= 1.25 * rows:
        return Sample(thinned, stride, whole, whole)
    size = rows // 8
    blocks = [track[first : first + size] for track in thinned for first in range(0, len(track), size)]
    whole = whole and len(blocks) == len(tracks)
    blocks = [block for block in blocks if len(block.measured)]
    count = min(max(round(rows * len(blocks) / sum(map(len, blocks))), 1), len(blocks))
    return Sample(
        [blocks[i] for i in np.linspace(0, len(blocks) - 1, count).astype(int)], stride, whole, count > 2
    )


class Fold(NamedTuple):
    train: Tracks
    forecasts: Forecasts
    rows: int  # that are measured and set aside
    places: np.ndarray  # of the training rows among the sample's


def make_folds(sample: Sample, scale: TimeScale, most: int, like: Tensor) -> list[Fold]:
    """Up to `most` ways to set data aside: whole records if there are several, or else a block of each."""
    folds, horizon = [], max(round(HORIZON * scale.rows), HORIZON)
    for index in range(BLOCKS - 1):
        train, aside, end = [], [], sum(map(len, sample.tracks))
        for number, track in enumerate(reversed(sample.tracks)):
            measured, end = track.measured, end - len(track)
            rows = end + np.arange(len(track))
            if sample.are_blocks and number % (BLOCKS - 1) == index and len(measured) > 1:
                aside.append((track, warmup_rows(track.measured), len(track)))
            elif sample.are_blocks or len(measured) < 3:
                train.append((track, rows))
            else:
                places = (len(measured) * (BLOCKS - index - side) // BLOCKS for side in (1, 0))
                first, last = (int(measured[max(place, 1) - 1]) + 1 for place in places)
                train += [
                    (track[x], rows[x]) for x in (slice(first), slice(last, None)) if len(track[x].measured)
                ]
                aside.append((track, first, last))
        pieces = [
            (track[: min(start + horizon, last)], start)
            for track, first, last in aside
            for start in range(
                first, last, horizon if sample.whole else min(horizon, -(-(last - first) // FORECASTS) or 1)
            )
        ]
        memories = cycle([scale.memory, min(scale.memory, max(SHORT_WARMUP // sample.stride, 2))])
        pieces = [warmed(track, start, next(memories)) for track, start in pieces]
        pieces = [(piece, rows) for piece, rows in pieces if piece.measured[-1] >= rows]
        if pieces and train:
            forecasts = Forecasts([piece for piece, _ in pieces], [rows for _, rows in pieces], like)
            tracks, numbers = zip(*train[::-1], strict=True)
            count = sum(len(track[first:last].measured) for track, first, last in aside)
            folds.append(Fold(Tracks(tracks, like), forecasts, count, np.concatenate(numbers)))
        if len(folds) == most:
            break
    return folds


def warmed(track: Track, start: int, memory: int) -> tuple[Track, int]:
    """The track from `start`, led by the rows that hold the last `memory` measurements; and how many those are."""
    before = track[:start].measured
    first = int(before[-min(memory + 1, len(before))])
    return track[first:], start - first
