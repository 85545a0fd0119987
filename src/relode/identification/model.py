"""What every fitted model offers, whether an ensemble or typed equations simulate it."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from relode.data.files import Table
from relode.data.files.codes import without_codes
from relode.errors import AccuracyWarning
from relode.identification.dead_time import behind_pade, with_delay_lines
from relode.identification.doubts import Warn
from relode.identification.facts import Facts, checked_record
from relode.identification.records.holds import holds_for
from relode.identification.records.reading import read_records
from relode.identification.records.record import Record
from relode.identification.rest import SteadyState
from relode.identification.step import Step
from relode.models.base import Model
from relode.naming import python_names

BAND = 1.96  # standard deviations: 95 % of a normal distribution


class _Pair(NamedTuple):
    outputs: np.ndarray
    std: np.ndarray


class Simulation(_Pair):
    """The outputs, and the standard deviation of a reading's difference from them: both (rows, outputs).

    It unpacks into these two. `warnings` says for each row why it is not to be trusted, or is empty text there.
    """

    warnings: np.ndarray

    def __new__(cls, outputs: np.ndarray, std: np.ndarray, warnings: np.ndarray | None = None) -> Self:
        simulation = super().__new__(cls, outputs, std)
        simulation.warnings = np.full(len(outputs), "", object) if warnings is None else warnings
        return simulation


class Forecast(NamedTuple):
    """Columns by their names, with the rows of all records end to end.

    An output's deviation includes the noise, and its `curve_deviations` does not. `marks` are each row's warnings.
    """

    values: dict[str, np.ndarray]
    deviations: dict[str, np.ndarray]
    curve_deviations: dict[str, np.ndarray]
    marks: np.ndarray


@contextmanager
def called_from_python() -> Iterator[list[str]]:
    """A list for doubts, of which each is given as an `AccuracyWarning` at the end."""
    doubts: list[str] = []
    with python_names():
        yield doubts
    for doubt in dict.fromkeys(doubts):
        warnings.warn(doubt, AccuracyWarning, stacklevel=4)


class FittedModel(Model):
    """In the data's own units. `inputs` are the columns that a simulation takes, with any doses last."""

    has_own_start = False  # whether it can begin without a measurement, even if later rows have some

    def __init__(self, facts: dict[str, Any]) -> None:
        super().__init__()
        self.facts = Facts(**facts)
        self.outputs, self.inputs = self.facts.outputs, self.facts.needed

    @property
    def delays(self) -> dict[str, float]:
        """The dead time of each input that has one, in the data's time unit."""
        raise NotImplementedError

    @property
    def has_band(self) -> bool:
        """Whether a table of predictions gets the deviations."""
        return True

    def read(self, table: Table, facts: Facts, notes: list[str], warn: Warn) -> list[Record]:
        """The records of a table that is to be predicted."""
        return read_records(table, facts, notes, needs_outputs=False)

    def forecast(
        self, records: Sequence[Record], warmups: Sequence[int], are_named: bool, notes: list[str], warn: Warn
    ) -> Forecast:
        """Each record from what its first `warmups` rows show. The labels of records that `are_named` were given."""
        raise NotImplementedError

    def facts_for(self, records: Sequence[Record], notes: list[str]) -> Facts:
        """With the holds that suit these records, unless the user has chosen them."""
        facts = self.facts
        holds = holds_for(records, facts.inputs, facts.holds, notes) if facts.finds_holds else facts.holds
        return dataclasses.replace(facts, holds=holds)

    def check_label(self, label: str) -> None:
        """Refuse one that names no training record with estimates of its own."""
        raise NotImplementedError

    def step(self) -> Step:
        """For action=export."""
        return with_delay_lines(self.undelayed_step(), self.facts.inputs, self.delays)

    def undelayed_step(self) -> Step:
        """That for the inputs as they act."""
        raise NotImplementedError

    def steady_state(self, u: Any = None) -> SteadyState:
        """The outputs at the rest under the constant inputs `u` that is nearest the training data, and its stability."""
        raise NotImplementedError

    def linearize(self, u: Any = None, state: ArrayLike | None = None) -> Any:
        """A `scipy.signal.StateSpace` for small changes about the inputs `u` and their rest, or about `state`."""
        raise NotImplementedError

    def simulate(
        self,
        times: ArrayLike,
        outputs: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        warmup: int | None = None,
        record: str | None = None,
    ) -> Simulation:
        """Estimate the state from the first rows of one record, and simulate the others freely.

        Rows that are not to be trusted give an `AccuracyWarning`, and a simulation that runs away a `SolveError`.

        Args:
            times: (rows,), never falling. Dates and durations count in seconds.
            outputs: (rows or fewer, outputs), measured at the first times; NaN where missing. None starts from the
                rest under the first inputs. A DataFrame's columns go by name, here and in `inputs`.
            inputs: (rows, inputs), if the model has any. Doses are NaN where there is none.
            warmup: how many rows of `outputs` to use; by default all.
            record: for typed equations, the training record whose own estimates to use; by default a new record.
        """
        with called_from_python() as doubts, torch.no_grad():
            given = checked_record(self.facts, times, outputs, inputs, warmup)
            if self.facts.codes:
                names, columns = (*self.outputs, *self.facts.inputs), (*given.outputs.T, *given.inputs.T)
                for name, column in zip(names, columns, strict=True):
                    column[:] = without_codes(column, name, given.where, doubts)
            if record is not None:
                self.check_label(str(record))
                given = dataclasses.replace(given, label=str(record))
            rows = int(given.measured[-1]) + 1 if len(given.measured) else 0
            found = self.forecast([given], [rows], are_named=record is not None, notes=[], warn=doubts.append)
        values, deviations = (np.column_stack([part[name] for name in self.outputs]) for part in found[:2])
        return Simulation(values, deviations, found.marks)

    def forward(self, times: Tensor, outputs: Tensor | None = None, inputs: Tensor | None = None) -> Tensor:
        """The outputs of `simulate`, as a tensor without a gradient."""
        return next(self.parameters()).new_tensor(self.simulate(times, outputs, inputs).outputs)

    def with_dead_times(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
        """The `StateSpace` of these matrices, behind Padé's approximation of each input's dead time."""
        from scipy.signal import StateSpace

        for name, delay in self.delays.items():
            a, b, c, d = behind_pade(a, b, c, d, self.facts.inputs.index(name), delay, self.facts.gap)
        return StateSpace(a, b, c, d)
