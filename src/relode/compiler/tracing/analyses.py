"""What has been found out about traces, kept for the next with the same key."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from relode.compiler.tracing.assumptions import Assumptions
from relode.compiler.tracing.flow import Flow, Unrecordable, reads_time
from relode.compiler.tracing.layouts import Shapes
from relode.compiler.tracing.lowering import lower
from relode.compiler.tracing.recipe import Recipe
from relode.compiler.tracing.resizing import Lowered, resized
from relode.compiler.tracing.trace import Trace
from relode.compiler.tracing.work import work_of
from relode.timing import off_the_clock

MOST_ANALYSES = 1024  # that are kept: a field has one for each batch size
# A field that needs more graphs than this, as `y.roll(k)` does for each k, would spend its time compiling.
MOST_GRAPHS = 16
CHANGING = "the field takes a mask, a place or an exponent that changes from solve to solve"


class Outcome(NamedTuple):
    found: Recipe | Unrecordable
    assumptions: Assumptions


class Analysis:
    """What holds for every trace with one key. `changing` are the index tensors that have been seen to change."""

    def __init__(self, trace: Trace, result: int, parts: Shapes) -> None:
        flow = Flow(trace, result)
        self.result, self.parts, self.reads_time = result, parts, reads_time(trace, result)
        self.external, self.counters, self.work = (
            sorted(flow.external),
            list(flow.counters.values()),
            work_of(flow),
        )
        self.outcomes: list[Outcome] = []
        self.changing: set[int] = set()

    def outcome_for(
        self, trace: Trace, verify: Callable[[Recipe], None], insists: bool
    ) -> Recipe | Unrecordable:
        """`verify` may refuse a new recipe. One who `insists` gets any number of them."""
        changed = set[int]()
        for found, assumptions in reversed(self.outcomes):
            if assumptions.hold_for_numbers(trace):
                if not (indices := assumptions.changed_indices(trace)):
                    return found
                changed.update(indices)
        if len(self.outcomes) >= MOST_GRAPHS and not insists:
            return Unrecordable(CHANGING)
        self.changing |= changed
        with off_the_clock():
            outcome = self._new_outcome(trace, verify, self.changing)
            if self.changing and isinstance(outcome.found, Unrecordable):  # Its tables may be too large.
                outcome = self._new_outcome(trace, verify, set())
        self.outcomes = [*self.outcomes[1 - MOST_GRAPHS :], outcome]
        return outcome.found

    def _new_outcome(self, trace: Trace, verify: Callable[[Recipe], None], changing: set[int]) -> Outcome:
        flow, key = Flow(trace, self.result), trace.key_without_sizes(self.result)
        if (other := _by_calls.get(key)) and (carried := resized(other, flow, self.parts)):
            return Outcome(*carried)
        assumptions = Assumptions([], {})
        try:
            recipe = lower(flow, self.parts, assumptions, changing)
            verify(recipe)
        except Unrecordable as refusal:
            # Without the traceback, which holds the tensors.
            return Outcome(Unrecordable(refusal.text, refusal.call), assumptions)
        if len(recipe.places) > 1:
            _keep(_by_calls, key, Lowered.of(recipe, assumptions, flow))
        return Outcome(recipe, assumptions)


_by_key: OrderedDict[Any, Analysis] = OrderedDict()
_by_calls: OrderedDict[Any, Lowered] = OrderedDict()
_lock = threading.Lock()


def analysis_of(trace: Trace, result: int, parts: Shapes) -> Analysis:
    key = trace.key(result), parts
    if (analysis := _by_key.get(key)) is None:
        _keep(_by_key, key, analysis := Analysis(trace, result, parts))
    return analysis


def _keep(kept: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    with _lock:
        kept[key] = value
        if len(kept) > MOST_ANALYSES:
            kept.popitem(last=False)
