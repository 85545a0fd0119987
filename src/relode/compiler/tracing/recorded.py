"""Recording a field's first evaluation, which is a real one: if there is no graph, the solve goes on from its value."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.compiler.internals import uncompiled
from relode.compiler.tracing.effects import Watch, describe
from relode.compiler.tracing.flow import Flow, Unrecordable, reads_time
from relode.compiler.tracing.lowering import Recipe, lower
from relode.compiler.tracing.scope import Binding
from relode.compiler.tracing.trace import Trace
from relode.compiler.tracing.turns import in_turn
from relode.timing import off_the_clock

MOST_ANALYSES = 128  # that are kept


@dataclass
class Analysis:
    """What holds for every trace with one key. `outcome` is None until a graph has been asked for."""

    reads_time: bool
    external: list[int]
    counters: list[tuple[int, float]]
    dense_work: tuple[int, int]
    outcome: Recipe | Unrecordable | None = None


_analyses: OrderedDict[Any, Analysis] = OrderedDict()
_lock = threading.Lock()


@dataclass(kw_only=True)
class RecordedField(GraphField):
    counters: Sequence[tuple[Binding | Tensor, float]]
    told: int = 0
    held: int = 1  # The counters already hold the recording's own evaluation.

    def count(self, evaluations: int) -> None:
        self.told += evaluations
        self._bring_to(self.told)

    def uncount(self) -> None:
        self._bring_to(1)

    def _bring_to(self, evaluations: int) -> None:
        more, self.held = evaluations - self.held, evaluations
        with in_turn() if self.counters else nullcontext():
            for counter, step in self.counters:
                if isinstance(counter, Tensor):
                    counter.data.add_(step * more)
                else:
                    counter.set(counter.get() + step * more)


class Recording:
    """`value` = call(*arguments), where the arguments are t, y and perhaps u, and `call` calls the user's `field`.

    `shapes` are those of the parts of y. Unless it is `watched`, the recording gives no graph. The field gets a copy of
    y, so that it can be told from any other tensor in the same memory.
    """

    def __init__(
        self,
        field: Any,
        call: Callable[..., Any],
        arguments: Sequence[Tensor],
        shapes: Sequence[tuple[int, ...]],
        watched: bool = True,
    ) -> None:
        self.field, self.call, self.shapes, self.y0 = field, call, tuple(shapes), arguments[1]
        self.arguments = [arguments[0], *(each.clone() for each in arguments[1:])]
        self.value: Any = None
        self.random = torch.get_rng_state()
        self._record(self.arguments, watched)

    def hand_over(self) -> None:
        """For a solve that goes on in PyTorch: if the field wrote to its state, it has now done so to y0."""
        copy = self.arguments[1]
        if not torch.equal(copy, self.y0) and not copy.isnan().any():
            self.y0.data.copy_(copy)

    @property
    def reads_time(self) -> bool:
        return self._analysis.reads_time or (self.watch is not None and self.watch.is_blind)

    @property
    def dense_work(self) -> tuple[int, int]:
        """As `Flow.dense_work`: a lower bound on the field's size, which needs no graph."""
        return self._analysis.dense_work

    @property
    def trainable(self) -> list[Tensor]:
        """The tensors from outside the call that it uses, and that need a gradient."""
        return [x for index in self._analysis.external if (x := self.trace.tensors[index]).requires_grad]

    def graph_field(self) -> GraphField | str:
        """The field for the kernels, or the reason why there is none."""
        found = self._graph_field()
        if self.trace.was_told_no_grad and not isinstance(found, str) and self.trace.has_grad:
            # Later states may need a gradient, and the field asks. It has no side effects, so it can be called again.
            t, y, *inputs = self.arguments
            value = self.value
            self._record([t, y if y.requires_grad else y.detach().requires_grad_(), *inputs], True)
            found.count(0)  # takes that call off the counters again
            found, self.value = self._graph_field(), value
        return found

    def _record(self, arguments: Sequence[Tensor], watched: bool) -> None:
        with in_turn() if watched else nullcontext() as has_turn, uncompiled():
            self.watch = watch = Watch(self.field) if watched else None
            self.trace = Trace(arguments, watch)
            with self.trace:
                self.value = watch.run(lambda: self.call(*arguments)) if watch else self.call(*arguments)
        if watch and not has_turn:
            watch.reason = "another thread is recording a field"
        self.result = self.trace.index(self.value) if isinstance(self.value, Tensor) else 1
        vars(self).pop("_analysis", None)

    @cached_property
    def _analysis(self) -> Analysis:
        key = (self.trace.key(self.result), self.shapes)
        with _lock:
            analysis = _analyses.get(key)
            if analysis is None:
                flow = Flow(self.trace, self.result)
                found = sorted(flow.external), list(flow.counters.values()), flow.dense_work()
                analysis = _analyses[key] = Analysis(reads_time(self.trace, self.result), *found)
                if len(_analyses) > MOST_ANALYSES:
                    _analyses.popitem(last=False)
        return analysis

    def _graph_field(self) -> GraphField | str:
        assert self.watch is not None
        if self.watch.reason is None and not torch.equal(self.random, torch.get_rng_state()):
            return "the field draws random numbers"
        analysis, tensors = self._analysis, self.trace.tensors
        outcome = analysis.outcome
        if isinstance(outcome, Recipe) and not all(
            torch.equal(tensors[i], x) for i, x in outcome.fixed.items()
        ):
            outcome = None
        if outcome is None and self.watch.reason is None:
            try:
                with off_the_clock():
                    outcome = lower(Flow(self.trace, self.result), self.shapes)
                    self._verify(self._made_by(outcome))
            except Unrecordable as refusal:
                outcome = Unrecordable(
                    refusal.text, refusal.call
                )  # without the traceback, which holds the tensors
            analysis.outcome = outcome
        if self.watch.reason is not None:
            return self.watch.reason
        if isinstance(outcome, Unrecordable):
            return (
                outcome.text
                if outcome.call is None
                else f"{describe(self.trace.places[outcome.call])} {outcome.text}"
            )
        assert outcome is not None
        return self._made_by(outcome)

    def _made_by(self, recipe: Recipe) -> RecordedField:
        assert self.watch is not None
        tensors, own = self.trace.tensors, None
        if recipe.own is not None:
            own = torch.cat([tensors[index].reshape(-1).to(tensors[1].dtype) for index in recipe.own[0]])[
                recipe.own[1]
            ]
        return RecordedField(
            recipe.graph,
            [tensors[index] for index in recipe.weights],
            recipe.samples,
            [tensors[each] if isinstance(each, int) else each for each in recipe.data],
            recipe.layout,
            own,
            is_guarded=recipe.is_guarded,
            counters=[
                *self.watch.counters,
                *((tensors[index], step) for index, step in self._analysis.counters),
            ],
        )

    @torch.no_grad()
    def _verify(self, field: GraphField) -> None:
        """A new graph must give the value that the field gave."""
        arguments, value = self.trace.tensors[: self.trace.arguments], self.trace.tensors[self.result]
        value = value.to(arguments[1].dtype)
        like = arguments[1]
        data = torch.cat(
            [like.new_zeros(0), *(torch.as_tensor(part).reshape(-1).to(like) for part in field.data)]
        )
        found, slack = field.eager(field.sources, data)(*arguments), torch.finfo(like.dtype).eps ** 0.5
        scale = value.nan_to_num(0, 0, 0).abs().max().item() + like.abs().max().item()
        if field.is_guarded and found.isnan().all():
            raise Unrecordable(
                f"the field computes with a NaN, or with an integer that {like.dtype} cannot hold"
            )
        if not torch.isclose(
            found, value, slack, slack * scale if scale < torch.inf else 0, equal_nan=True
        ).all():
            raise Unrecordable("the recorded operations do not give the field's value")
