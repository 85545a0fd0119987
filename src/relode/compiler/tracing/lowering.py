"""From a trace to a graph."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.derivatives import pull_back
from relode.compiler.graph.graph import TooLarge, Value
from relode.compiler.tracing.assumptions import Assumptions
from relode.compiler.tracing.exactness import converted
from relode.compiler.tracing.flow import Flow, Unrecordable
from relode.compiler.tracing.layouts import Shapes, layouts
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.recipe import OwnValues, Recipe, are_rows
from relode.compiler.tracing.rules import CASTS, FILLS, RULES, filled
from relode.compiler.tracing.samples import MOST_ENTRIES, UNWRITTEN, Mixed, Samples
from relode.compiler.tracing.trace import Call, name_of, refs_in, thawed


def lower(flow: Flow, parts: Shapes, assumptions: Assumptions, changing: Collection[int]) -> Recipe:
    """`parts` are the shapes of the state's. The `assumptions` are added to, also if there is no graph."""
    trace = flow.trace
    flow.check()
    for place in flow.lowered:
        function = trace.calls[place].function
        if function not in RULES and function not in FILLS and function is not torch.autograd.grad:
            raise Unrecordable(f"calls {name_of(function)}, which the kernels do not have", place)
    if any(trace.tensors[index].numel() > MOST_ENTRIES for index in flow.live):
        raise Unrecordable("the batch is too large for the kernels")
    reason = "the field's samples interact, and have inputs, times or steps of their own"
    for number, layout in enumerate(layouts(flow, parts)):
        try:
            with torch.device("cpu"):
                return _Lowering(flow, Context(Samples(layout), trace, assumptions, changing)).recipe(number)
        except TooLarge:
            reason = "the field is too wide for the kernels, or too many samples interact"
        except Mixed:
            pass
    raise Unrecordable(reason)


class _Lowering:
    def __init__(self, flow: Flow, context: Context) -> None:
        self.flow, self.trace, self.context, self.samples = flow, flow.trace, context, context.samples
        self.operands = [
            Operand(index, real, index in flow.live) for index, real in enumerate(self.trace.tensors)
        ]
        # What the field differentiates by gets slots of its own, so that only paths through it count.
        self.watched = {index for call in flow.gradients for index in refs_in(call.arguments[1])}
        self.follows_grad_mode = self.trace.has_grad or bool(flow.gradients)
        self.aliased: set[int] = set()  # storages that have ids in two places, and so cannot be written

    def recipe(self, layout: int) -> Recipe:
        flow, samples, graph = self.flow, self.samples, self.samples.graph
        t, y, *inputs = self.operands[: self.trace.arguments]
        state, places = np.empty(y.real.numel(), np.int64), samples.layout.places
        state[places] = samples.state
        self._define(y, state)
        self._define(t, samples.labelled(graph.time.slots) if t.real.ndim else samples.shared(graph.time))
        for u in inputs:
            is_shared = u.real.ndim == 0
            signal = graph.input(1 if is_shared else u.real.shape[-1])
            self._define(u, samples.shared(signal) if is_shared else samples.labelled(signal.slots))
        buffers = flow.external & flow.live
        if len(buffers) > 1:
            raise Unrecordable("the field keeps its buffer in several tensors")
        for index in buffers:
            self._define(self.operands[index], np.full(self.trace.tensors[index].shape, UNWRITTEN))
        lowered = set(flow.lowered)
        for place, call in enumerate(self.trace.calls):
            try:
                if place in lowered:
                    self._lower(place)
                elif call.function in FILLS and flow.storages[call.results[0]] not in self._written:
                    self.operands[call.results[0]].ids = self._ids_of(call)
            except Unrecordable as error:
                raise Unrecordable(error.text, None if error.text.startswith("the ") else place) from None
        return Recipe(
            graph=samples.finish(self.context.array(self.operands[flow.result])),
            layout=layout,
            places=places,
            is_in_rows=are_rows(places),
            weights=samples.weights,
            data=samples.data,
            own=self._own() if samples.own else None,
            is_guarded=bool(samples.conditions),
        )

    @property
    def _written(self) -> set[int]:
        return {self.flow.storages[target] for target in self.flow.writes if target is not None}

    def _own(self) -> OwnValues:
        samples = self.samples
        entries, edges = (
            np.stack([column for column, _ in samples.own.values()], axis=1),
            np.array(samples.edges),
        )
        owners, places = np.unique(np.searchsorted(edges, entries, "right") - 1, return_inverse=True)
        shifts = np.cumsum([0, *np.diff(edges)[owners[:-1]]]) - edges[owners]
        return OwnValues(
            tensors=[samples.captured[owner][0] for owner in owners],
            places=torch.from_numpy(entries + shifts[places].reshape(entries.shape)),
        )

    def _lower(self, place: int) -> None:
        call, target = self.trace.calls[place], self.flow.writes[place]
        storages, results = self.flow.storages, [self.operands[index] for index in call.results]
        if (
            target is None
            and results
            and all(result.ids is not None for result in results)
            and call.function in CASTS
        ):
            return  # it gave its argument back
        if place in self.flow.totals:
            results[0].ids = self.context.ids(self.operands[call.arguments[0].index]).clone()
            return
        found = self._ids_of(call)
        parts = list(found) if isinstance(found, tuple | list) else [found]
        if found is None or (target is None and len(parts) != len(results)):
            raise Unrecordable(f"calls {name_of(call.function)} in a way that the kernels do not have")
        is_cut = self.follows_grad_mode and not call.has_grad and call.function is not torch.autograd.grad
        for result, ids in zip(results if target is None else [self.operands[target]], parts, strict=True):
            ids = converted(self.context, call, self.operands, result.real, torch.as_tensor(ids))
            if target is not None:
                if storages[target] in self.aliased or (is_cut and self.trace.has_grad):
                    raise Unrecordable("writes to a tensor that autograd does not follow")
                self.context.ids(result).copy_(ids.clone())
            elif result.ids is None:
                is_view = any(storages[index] == storages[result.index] for index in refs_in(call.arguments))
                ids = (
                    torch.from_numpy(self.context.each(lambda x: x.apply("detach"), ids.numpy()))
                    if is_cut
                    else ids
                )
                shared = [self.operands[index].ids for index in refs_in(call.arguments)]
                if (
                    is_view
                    and result.index not in self.watched
                    and any(_share_memory(ids, other) for other in shared)
                ):
                    result.ids = ids
                else:
                    self.aliased.update([storages[result.index]] if is_view else [])
                    self._define(result, ids.numpy())

    def _ids_of(self, call: Call) -> Any:
        try:
            arguments = [self._thawed(argument) for argument in call.arguments]
            keywords = {name: self._thawed(value) for name, value in call.keywords}
            self.context.result = self.trace.tensors[call.results[0]].shape if call.results else torch.Size()
            if call.function in FILLS:
                return filled(
                    self.context, call.function, self.trace.tensors[call.results[0]], arguments, keywords
                )
            keywords.pop("out", None), keywords.pop("inplace", None)
            if call.function is torch.autograd.grad:
                return self._gradient(*arguments, **keywords)
            return RULES[call.function](self.context, *arguments, **keywords)
        except (TypeError, ValueError, KeyError, IndexError, AttributeError, RuntimeError):
            return None  # the rule does not know these arguments

    def _thawed(self, value: Any) -> Any:
        return thawed(value, self.operands.__getitem__)

    def _define(self, operand: Operand, ids: np.ndarray) -> None:
        """With the strides of the real tensor, so that a later reshape is a view of the ids if it is one of that."""
        real = operand.real
        ids = ids.reshape(real.shape)
        if operand.index in self.watched:
            ids = self.context.each(lambda x: x.apply("copy"), ids)
        operand.ids = torch.empty_like(real, dtype=torch.int64, requires_grad=False).copy_(
            torch.from_numpy(ids)
        )

    def _gradient(
        self, outputs: Sequence[Operand], inputs: Sequence[Operand], grad_outputs: Any = None, **options: Any
    ) -> list[np.ndarray] | None:
        """`torch.autograd.grad` within the field."""
        if options.get("is_grads_batched") or not all(x.is_live for x in inputs):
            return None
        context, samples, graph = self.context, self.samples, self.samples.graph
        given = grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
        results, seeds = [], []
        for output, seed in zip(outputs, given, strict=True):
            ids = context.array(output)
            weights = np.broadcast_to(context.array(1 if seed is None else seed), ids.shape)
            pairs = samples.rows(
                lambda a, b: Value(graph, np.hstack([a.slots, b.slots])), ids[..., None], weights[..., None]
            )
            ((order, _),) = samples.aligned(ids)
            chosen = pairs.reshape(-1, 2)[order[0]] // (samples.count + 1)
            results.append(chosen[:, 0])
            seeds.append(chosen[:, 1])
        found = []
        for x in inputs:
            ((order, sources),) = samples.aligned(context.array(x))
            if len(order) != samples.count:
                raise Mixed  # the gradient for what all samples share is a sum over them
            value = Value(
                graph, pull_back(graph, np.concatenate(results), np.concatenate(seeds), sources.slots)[0]
            )
            ids = np.empty(x.real.numel(), np.int64)
            ids[order] = samples.labelled(
                (value if options.get("create_graph") else value.apply("detach")).slots
            )
            found.append(ids.reshape(x.real.shape))
        return found


def _share_memory(ids: Tensor, other: Tensor | None) -> bool:
    return other is not None and ids.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
