"""Recording a field's first evaluation, which is a real one: if there is no graph, the solve goes on from its value."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField
from relode.compiler.internals import uncompiled
from relode.compiler.tracing.analyses import analysis_of
from relode.compiler.tracing.effects import Watch, describe
from relode.compiler.tracing.flow import Unrecordable
from relode.compiler.tracing.layouts import Shapes
from relode.compiler.tracing.recipe import Recipe
from relode.compiler.tracing.rehearsal import Rehearsal
from relode.compiler.tracing.scope import Binding
from relode.compiler.tracing.trace import Trace
from relode.compiler.tracing.turns import in_turn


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
    """`value` = call(*arguments), where the arguments are t, y and any signals, and `call` calls the user's `field`.

    `parts` are the shapes of the parts of y. Unless it is `watched`, the recording gives no graph. The field gets a copy
    of y, so that it can be told from any other tensor in the same memory.
    """

    def __init__(
        self,
        field: Any,
        call: Callable[..., Any],
        arguments: Sequence[Tensor],
        parts: Shapes,
        watched: bool = True,
        is_rehearsal: bool = False,
    ) -> None:
        self.field, self.call, self.parts, self.given = field, call, tuple(parts), arguments
        self.arguments = [arguments[0], *(each.clone() for each in arguments[1:])]
        self.random = torch.get_rng_state()
        with in_turn() if watched else nullcontext() as has_turn, uncompiled():
            self.watch = watch = Watch(field, stops=is_rehearsal) if watched else None
            self.trace = (
                Rehearsal(self.arguments, watch) if watch and is_rehearsal else Trace(self.arguments, watch)
            )
            run = partial(call, *self.arguments)
            try:
                with self.trace:
                    self.value: Any = watch.run(run) if watch else run()
                self.draws = not torch.equal(self.random, torch.get_rng_state())
            finally:
                if isinstance(self.trace, Rehearsal):
                    self.trace.take_back()
        if watch and not has_turn:
            watch.reason, watch.has_set_up = "another thread is recording a field", False
        self.result = self.trace.index(self.value) if isinstance(self.value, Tensor) else 1
        self.analysis = analysis_of(self.trace, self.result, self.parts)
        self.reads_time = self.analysis.reads_time or (watch is not None and watch.is_blind)

    def hand_over(self) -> None:
        """For a solve that goes on in PyTorch: if the field wrote to its state, it has now done so to y0."""
        copy, y0 = self.arguments[1], self.given[1]
        if not torch.equal(copy, y0) and not copy.isnan().any():
            y0.data.copy_(copy)

    @property
    def trainable(self) -> list[Tensor]:
        """The tensors from outside the call that it uses, and that need a gradient."""
        return [x for index in self.analysis.external if (x := self.trace.tensors[index]).requires_grad]

    def graph_field(self, insists: bool = False) -> GraphField | str:
        """The field for the kernels, or the reason why there is none. One who `insists` lets it compile any number."""
        assert self.watch is not None
        found = self._graph_field(insists)
        # Later states may need a gradient, and the field asks.
        asks = self.trace.was_told_no_grad and self.trace.has_grad
        if not (self.watch.has_set_up or (asks and not isinstance(found, str))):
            return found
        t, y, *signals = self.given
        y = y.detach().requires_grad_() if asks and not y.requires_grad else y
        again = Recording(self.field, self.call, [t, y, *signals], self.parts, is_rehearsal=True)
        self.reads_time |= again.reads_time
        later = again._graph_field(insists)
        is_same = not isinstance(later, str) and torch.allclose(again.value, self.value, equal_nan=True)
        return later if is_same or not self.watch.has_set_up else found

    def _graph_field(self, insists: bool) -> GraphField | str:
        assert self.watch is not None
        if self.watch.reason is not None:
            return self.watch.reason
        if self.draws:
            return "the field draws random numbers"
        outcome = self.analysis.outcome_for(self.trace, self._verify, insists)
        if isinstance(outcome, Recipe):
            return self._made_by(outcome)
        if outcome.call is None:
            return outcome.text
        return f"{describe(self.trace.places[outcome.call])} {outcome.text}"

    def _made_by(self, recipe: Recipe) -> RecordedField:
        assert self.watch is not None
        trace = self.trace
        counted = [(trace.tensors[index], trace.numbers[step]) for index, step in self.analysis.counters]
        return RecordedField(
            graph=recipe.graph,
            weights=[trace.tensors[index] for index in recipe.weights],
            samples=len(recipe.places),
            data=recipe.data_in(trace),
            layout=None if recipe.is_in_rows else recipe.places,
            own=recipe.own_in(trace),
            is_guarded=recipe.is_guarded,
            counters=[*self.watch.counters, *counted],
        )

    @torch.no_grad()
    def _verify(self, recipe: Recipe) -> None:
        """A new graph must give the value that the field gave."""
        field = self._made_by(recipe)
        arguments, value = self.trace.tensors[: self.trace.arguments], self.trace.tensors[self.result]
        value = value.to(arguments[1].dtype)
        like = arguments[1]
        data = torch.cat(
            [
                like.new_zeros(0),
                *(torch.as_tensor(part, dtype=like.dtype, device="cpu").reshape(-1) for part in field.data),
            ]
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
