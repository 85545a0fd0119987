"""What a fitted model knows of its columns, and the arguments of its methods checked against them."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from relode import limits
from relode.equations.spelling import label_test
from relode.errors import InputError
from relode.identification.collinearity import Relation
from relode.identification.records.columns import equal_labels
from relode.identification.records.record import Columns, Record

# Of the searches that choose a fit's stages. Raise it when they change, so that a stored run is not carried on with
# stages that its search would no longer ask for.
SEARCH_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts(Columns):
    """What predicting and resuming need to know about the training run."""

    ranges: list[list[float]]  # each input's lowest and highest value
    holds: list[str]  # how each runs between rows
    gap: float | None  # the usual time between rows, if there is one
    limited: bool = False  # whether it began with a limit on its steps, and so without a search
    outliers: bool = False  # whether wild readings are left out
    finds_delays: bool = False
    finds_holds: bool = False
    relations: list[Relation] = dataclasses.field(default_factory=list)  # between inputs that moved together
    # The values of inputs that only the noise reads.
    defaults: dict[str, float] = dataclasses.field(default_factory=dict)
    search_version: int = SEARCH_VERSION

    @property
    def needed(self) -> list[str]:
        """The columns that a simulation takes: the inputs, and then the events."""
        return list(dict.fromkeys(name for name in (*self.inputs, *self.events) if name not in self.defaults))

    @property
    def time_unit(self) -> str:
        """To write after a duration. Only that of dates is known."""
        return " s" if self.dated else ""


def checked_record(facts: Facts, times: Any, outputs: Any, inputs: Any, warmup: int | None) -> Record:
    """The arguments of `simulate` as a record. Outputs past the warm-up are NaN."""
    moments, needed = _columns("times", _seconds(times, facts.dated), ["time"])[:, 0], facts.needed
    if not len(moments) or not np.isfinite(moments).all() or (np.diff(moments) < 0).any():
        raise InputError("times must be finite and must never fall. Sort the rows.")
    if inputs is None and needed:
        raise InputError(f"The model is driven by {needed}. Give their values at each time as inputs.")
    given = _columns(
        "inputs", np.empty((len(moments), 0)) if inputs is None else _with_tests(inputs, needed), needed
    )
    if len(given) != len(moments):
        raise InputError(f"inputs must have a row for each of the {len(moments)} times, not {len(given)}.")
    cells = {name: np.full(len(moments), value) for name, value in facts.defaults.items()}
    cells |= zip(needed, given.T, strict=True)
    driving = np.array([cells[name] for name in facts.inputs]).reshape(-1, len(moments)).T
    if np.isinf(given).any() or np.isnan(driving).any():
        raise InputError(f"inputs must have a finite value at each of the {len(moments)} times.")
    known = _columns(
        "outputs", np.empty((0, len(facts.outputs))) if outputs is None else outputs, facts.outputs
    )
    if len(known) > len(moments) or np.isinf(known).any():
        raise InputError(f"outputs must be finite or NaN, in at most the {len(moments)} rows of times.")
    known = known if warmup is None else known[: limits.check_count("warmup", warmup, limits.GRID)]
    if len(known) and np.isnan(known).all():
        raise InputError(
            "The warm-up rows hold no output, so the state is unknown. Give at least one, or None."
        )
    padded = np.pad(known, ((0, len(moments) - len(known)), (0, 0)), constant_values=np.nan)
    record = Record.of_arrays(times=moments, outputs=padded, inputs=driving)
    return dataclasses.replace(record, events={name: cells[name] for name in facts.events})


def _with_tests(inputs: Any, names: Sequence[str]) -> Any:
    """A DataFrame's labels are compared for the names that stand for such comparisons."""
    for name in names if isinstance(inputs, pd.DataFrame) else ():
        if (test := label_test(name)) and test[0] in inputs:
            labels = [None if pd.isna(cell) else str(cell) for cell in inputs[test[0]]]
            inputs = inputs.assign(**{name: equal_labels(labels, test[1])})
    return inputs


def checked_point(what: str, values: Any, names: Sequence[str]) -> np.ndarray:
    """One finite value for each name: in their order, or by name in a mapping or a Series."""
    if isinstance(values, Mapping | pd.Series) and not isinstance(
        getattr(values, "index", None), pd.RangeIndex
    ):
        if missing := [name for name in names if name not in values]:
            raise InputError(f"{what} has no value for '{missing[0]}'.")
        values = [values[name] for name in names]
    try:
        point = np.array([] if values is None else values, dtype=np.float64).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{what} must be numbers.") from None
    if len(point) != len(names) or not np.isfinite(point).all():
        raise InputError(
            f"{what} must hold one finite number for each of {list(names)}, not {point.tolist()}."
        )
    return point


def _seconds(times: Any, dated: bool) -> np.ndarray:
    moments = np.asarray(times.numpy(force=True) if isinstance(times, Tensor) else times)
    if moments.dtype.kind == "O" and moments.size and isinstance(moments.flat[0], datetime.date):
        moments = pd.to_datetime(moments.ravel(), utc=True).tz_localize(None).to_numpy()
    if moments.dtype.kind == "M":
        if not dated:
            raise InputError("times are dates, but those of the training data are numbers. Give them alike.")
        moments = moments - np.datetime64(0, "s")
    return moments / np.timedelta64(1, "s") if moments.dtype.kind == "m" else moments


def _columns(what: str, values: Any, names: Sequence[str]) -> np.ndarray:
    if isinstance(values, pd.DataFrame) and set(names) <= set(values.columns):
        values = values[list(names)]
    elif isinstance(values, pd.DataFrame) and len(names) > 1 and values.columns.inferred_type == "string":
        raise InputError(f"{what} must have the columns {list(names)}, not {list(values.columns)}.")
    try:
        array = np.array(values.numpy(force=True) if isinstance(values, Tensor) else values, dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers.") from None
    if array.ndim < 2 and names:
        array = array.reshape(-1, 1) if len(names) == 1 else array.reshape(1, -1)
    if array.ndim != 2 or array.shape[1] != len(names):
        raise InputError(
            f"{what} must have the shape (rows, {len(names)}) for {list(names)}, not {array.shape}."
        )
    return array
