"""What a graph takes for granted about the Python numbers and index tensors of the trace that it was made from.

Any other number is data, and may change from solve to solve without a new graph.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.compiler.tracing.trace import Trace


class Question(NamedTuple):
    """`ask(trace.numbers[number])` gave the `answer`."""

    number: int
    ask: Callable[[Any], Any]
    answer: Any


def itself(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


class Assumptions:
    """`indices` holds tensors by their place in the trace."""

    def __init__(self, questions: list[Question], indices: dict[int, Tensor]) -> None:
        self.questions, self.indices = questions, indices

    def hold_for_numbers(self, trace: Trace) -> bool:
        return all(ask(trace.numbers[number]) == answer for number, ask, answer in self.questions)

    def changed_indices(self, trace: Trace) -> list[int]:
        return [place for place, old in self.indices.items() if not torch.equal(trace.tensors[place], old)]

    def without(self, numbers: Collection[int]) -> "Assumptions":
        return Assumptions([each for each in self.questions if each.number not in numbers], self.indices)
