"""A graph together with the numbers that it is to run on: what a front end hands to the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.graph import Graph
from relode.compiler.graph.interpreter import Interpreter


class Unguarded(Exception):
    """A guarded graph has given a NaN, which may stand for something that only PyTorch can compute or refuse."""


@dataclass
class GraphField:
    """`graph` at the parameters `weights` and the `data`, each flattened and joined, for a state of `samples` rows.

    `layout` (samples, width) says where each sample's numbers are in the flat state, unless they lie row by row.
    `own` (samples, count) holds the values of the graph's further states, which stay constant. With several `nodes`,
    those are every weight's first axis.
    """

    graph: Graph
    weights: Sequence[Tensor]
    samples: int
    data: Sequence[Tensor | float] = ()
    layout: np.ndarray | None = None
    own: Tensor | None = None
    nodes: int = 1
    is_guarded: bool = False  # whether its slope is NaN where an index is out of range, or an integer inexact

    @property
    def sources(self) -> Sequence[Tensor]:
        """What gets a gradient, other than y0."""
        return self.weights if self.own is None else [*self.weights, self.own]

    def nudged(self, nudge: Callable[[Tensor], Tensor]) -> "GraphField":
        """The same field at other weights."""
        own = nudge(self.own) if self.own is not None and self.own.requires_grad else self.own
        weights = [nudge(weight) if weight.requires_grad else weight for weight in self.weights]
        return replace(self, weights=weights, own=own)

    def uncount(self) -> None:
        """Takes back all that `count` was told, since the solve is to begin again in PyTorch."""

    def count(self, evaluations: int) -> None:
        """Called with the number of evaluations that the kernels have made in the field's place."""

    def eager(self, sources: Sequence[Tensor], data: Tensor) -> Callable[..., Tensor]:
        """The same field for PyTorch, at other `sources` and the flat `data`."""
        interpreter, count = Interpreter(self.graph), len(self.weights)
        parameters = torch.cat([data[:0], *(weight.reshape(-1).to(data) for weight in sources[:count])])[None]
        layout = None if self.layout is None else torch.from_numpy(self.layout)

        def field(t: Tensor, y: Tensor, *signals: Tensor) -> Tensor:
            rows = y.reshape(self.samples, -1) if layout is None else y.reshape(-1)[layout]
            given = {"state": torch.cat([rows, *sources[count:]], 1), "time": t.reshape(-1, 1).to(y)}
            given |= {"parameter": parameters, "data": data[None]}
            if signals:
                given["input"] = torch.cat([self._by_sample(signal) for signal in signals], 1)
            slope = interpreter(given)[:, : rows.shape[1]]
            return (slope if layout is None else slope.reshape(-1)[layout.reshape(-1).argsort()]).reshape(
                y.shape
            )

        return field

    def _by_sample(self, signal: Tensor) -> Tensor:
        """It has a row for each sample, or else is the same for all."""
        rows = signal.reshape(-1, signal.shape[-1] if signal.ndim else 1)
        return rows if len(rows) == self.samples else rows[:1].expand(self.samples, -1)
