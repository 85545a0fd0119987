"""Which calls of a trace the graph must hold.

A tensor is live if it depends on t, y or u. All else is the same at every evaluation, so PyTorch has already computed
it for the whole solve, by whatever operations and with its own gradient, and the graph takes it as a number.
"""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from relode.compiler.internals import has_storage
from relode.compiler.tracing.trace import Call, NumberRef, Ref, Trace, name_of, refs_in

# These take only the shape, dtype or device of their second tensor, and these of their first.
SHAPED_BY_SECOND = frozenset(("to", "type_as", "expand_as", "view_as", "reshape_as"))
FACTORIES = ("zeros", "ones", "empty", "full")
SHAPED_BY_FIRST = {"new_tensor", *(form for name in FACTORIES for form in (f"{name}_like", f"new_{name}"))}
OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
IN_PLACE = {f"__i{name}__" for name in OPERATORS}
# These change state even where they take no live tensor.
STATEFUL = frozenset(("__set__", "backward", "register_hook", "retain_grad"))
LEAVING = {
    **{name: f"calls .{name}() on" for name in ("item", "numpy", "tolist")},
    **{f"__{name}__": f"calls {name}() on" for name in ("float", "int")},
    "__bool__": "branches on",
    "__index__": "indexes with",
    "__array__": "makes a NumPy array of",
    "tensor": "calls torch.tensor on",
}


class Unrecordable(Exception):
    """Why there is no graph. `call` is the index of the call at fault, whose line then begins the sentence."""

    def __init__(self, text: str, call: int | None = None) -> None:
        super().__init__(text)
        self.text, self.call = text, call


def reads_of(call: Call) -> list[int]:
    name = name_of(call.function)
    if name in SHAPED_BY_SECOND:
        return refs_in(call.arguments[:1])
    return refs_in((call.arguments[name in SHAPED_BY_FIRST :], call.keywords))


def written_by(call: Call) -> int | None:
    name, keywords = name_of(call.function), dict(call.keywords)
    target = keywords.get("out")
    is_method = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_method or name in IN_PLACE or name == "__setitem__" or keywords.get("inplace") == (bool, True):
        target = call.arguments[0] if call.arguments else None
    return target.index if isinstance(target, Ref) else None


def changed_state(call: Call) -> str | None:
    """What the call changes, other than a tensor that it is seen to write to."""
    name = name_of(call.function)
    if name in STATEFUL:
        return "sets an attribute of a tensor" if name == "__set__" else f"calls {name}"
    is_training = (bool, True) in (dict(call.keywords).get("training"), *call.arguments[5:6])
    return "uses BatchNorm in training mode" if name == "batch_norm" and is_training else None


def reads_time(trace: Trace, result: int) -> bool:
    """Whether the time, which is the first tensor, reaches the result or leaves PyTorch."""
    timed = {0}
    for call in trace.calls:
        if not timed.isdisjoint(reads_of(call)):
            if not call.results or written_by(call) is not None:
                return True
            timed.update(call.results)
    return result in timed


class Flow:
    """`lowered` lists the calls for the graph, and `counters` the tensors that are only counted up, with the number that
    they are counted up by.

    A storage is `dirty` if it is written after a live call has read it, or with live values. Then every tensor in it
    is live from the start, so that the graph can follow the writes through any view.
    """

    def __init__(self, trace: Trace, result: int) -> None:
        self.trace, self.storages = trace, [_storage(tensor) for tensor in trace.tensors]
        self.reads, self.writes = (
            [reads_of(call) for call in trace.calls],
            [written_by(call) for call in trace.calls],
        )
        known, self.external = set(range(trace.arguments)), set[int]()
        for call in trace.calls:
            self.external |= set(refs_in((call.arguments, call.keywords))) - known
            known |= self.external | set(call.results)
        self.external |= {result} - known
        self.outlasting = {self.storages[index] for index in self.external}
        uses = Counter(self.storages[index] for reads in self.reads for index in reads)
        self.counters = {
            place: (target, call.arguments[-1].index)
            for place, (call, target) in enumerate(zip(trace.calls, self.writes, strict=True))
            if target in self.external
            and name_of(call.function) in ("add_", "__iadd__")
            and isinstance(call.arguments[-1], NumberRef)
            and call.arguments[-1].kind in (int, float)
            and not call.keywords
            and uses[self.storages[target]] == 1
            and self.storages[target] != self.storages[result]
        }
        self.dirty: set[int] = set()
        while self._follow():
            pass
        self.result = result

    def _follow(self) -> bool:
        """Find the live tensors, and say whether a further storage has turned out dirty."""
        storages, count = self.storages, len(self.dirty)
        self.live = {index for index, storage in enumerate(storages) if storage in self.dirty}
        self.live |= set(range(self.trace.arguments))
        self.lowered, consumed = [], set(self.outlasting)
        for place, (call, reads, target) in enumerate(
            zip(self.trace.calls, self.reads, self.writes, strict=True)
        ):
            if place in self.counters:
                continue
            is_live = not self.live.isdisjoint((*reads, *call.results))
            if target is not None and (is_live or storages[target] in consumed):
                self.dirty.add(storages[target])
            if is_live:
                self.lowered.append(place)
                self.live.update(call.results)
                consumed.update(storages[index] for index in reads)
        return len(self.dirty) > count

    @cached_property
    def gradients(self) -> list[Call]:
        """The live calls of `torch.autograd.grad`."""
        calls = (self.trace.calls[place] for place in self.lowered)
        return [call for call in calls if call.function is torch.autograd.grad]

    @cached_property
    def totals(self) -> set[int]:
        """The sums over a batch that are only differentiated, as in grad(energy.sum(), y): one for each sample."""
        reads = Counter([self.result, *(index for place in self.lowered for index in self.reads[place])])
        outputs = Counter(index for call in self.gradients for index in refs_in(call.arguments[0]))
        return {
            place
            for place in self.lowered
            if name_of((call := self.trace.calls[place]).function) == "sum"
            and len(call.arguments) == 1
            and not call.keywords
            and call.has_grad
            and 0 < outputs[call.results[0]] == reads[call.results[0]]
        }

    def check(self) -> None:
        """Refuse side effects on tensors, and values that leave PyTorch."""
        trace, storages = self.trace, self.storages
        given = {storages[index] for index in range(trace.arguments)}
        made = given | {
            storages[index]
            for place in self.lowered
            for index in trace.calls[place].results
            if all(storages[index] != storages[other] for other in refs_in(trace.calls[place][1:3]))
        }
        if not made.isdisjoint(self.outlasting):
            raise Unrecordable(
                "the field wraps a tensor where that cannot be seen, as Variable and Parameter do"
            )
        stateful, lowered = set(range(1, trace.arguments)), set(self.lowered)
        for place, (call, target) in enumerate(zip(trace.calls, self.writes, strict=True)):
            name = name_of(call.function)
            if what := changed_state(call):
                raise Unrecordable(what, place)
            if target is not None and place not in self.counters:
                if storages[target] in given:
                    raise Unrecordable("writes to its argument", place)
                if storages[target] in self.outlasting and storages[target] != storages[self.result]:
                    raise Unrecordable("writes to a tensor that outlives the call", place)
            is_stateful = not stateful.isdisjoint(self.reads[place])
            is_copy = name == "tensor" and isinstance(call.arguments[0] if call.arguments else None, Ref)
            if (
                place in lowered
                and name in LEAVING
                and not is_copy
                and not self.live.isdisjoint(self.reads[place])
            ):
                raise Unrecordable(f"{LEAVING[name]} {'the state' if is_stateful else 'the time'}", place)
            if is_stateful:
                stateful.update(call.results)


def _storage(tensor: Tensor) -> int:
    has_memory = tensor.layout is torch.strided and tensor.numel() and has_storage(tensor)
    return tensor.untyped_storage().data_ptr() if has_memory else id(tensor)
