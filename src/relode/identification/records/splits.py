"""Which rows train, and which are held out for the test."""

from typing import NamedTuple

import numpy as np

from relode.identification.records.record import Record


class Split(NamedTuple):
    """Each of `test` is simulated after its first `warmups` rows. Unless `whole`, those are training rows."""

    train: list[Record]
    test: list[Record]
    warmups: list[int]
    whole: bool


def warmup_rows(measured: np.ndarray) -> int:
    """A record that is held out whole gives a tenth of its `measured` rows, from 1 to 50, as its warm-up."""
    return int(measured[min(max(len(measured) // 10, 1), 50) - 1]) + 1


def hold_out(records: list[Record], fraction: float) -> Split:
    """The last records where that share is one or more, and otherwise the end of each."""
    usable = [index for index, record in enumerate(records) if len(record.measured) > 1]
    count = min(int(fraction * len(usable) + 0.5), len(usable) - 1) if len(usable) > 2 else 0
    if count:
        test, held = [records[index] for index in usable[-count:]], set(usable[-count:])
        train = [record for index, record in enumerate(records) if index not in held]
        return Split(train, test, [warmup_rows(record.measured) for record in test], whole=True)
    train, test, warmups = [], [], []
    for record in records:
        measured = record.measured
        kept = max(len(measured) - int(fraction * len(measured) + 0.5), 1)
        train.append(record[: measured[kept - 1] + 1])
        if kept < len(measured):
            test.append(record)
            warmups.append(len(train[-1]))
    return Split(train, test, warmups, whole=False)
