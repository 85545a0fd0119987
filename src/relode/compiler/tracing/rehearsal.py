"""A further call of a field, which leaves no trace.

The call before it had no side effect, or only set the field up. This one is stopped before anything that could not be
taken back, and all else that it does is taken back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relode.compiler.tracing.effects import Watch
from relode.compiler.tracing.flow import Flow, changed_state, written_by
from relode.compiler.tracing.trace import Call, Trace


class Rehearsal(Trace):
    watch: Watch

    def __init__(self, arguments: Sequence[Tensor], watch: Watch) -> None:
        super().__init__(arguments, watch)
        self._random, self._overwritten = torch.get_rng_state(), list[tuple[int, Tensor]]()

    def before(
        self, function: Any, arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]
    ) -> None:
        call = Call(function, arguments, keywords, results=(), has_grad=False)
        if what := changed_state(call):
            self.watch.refuse(None, what)
        if (target := written_by(call)) is not None:
            self._overwritten.append((target, self.tensors[target].detach().clone()))

    def take_back(self) -> None:
        self.watch.scope.take_back()
        torch.set_rng_state(self._random)
        if self._overwritten:
            flow = Flow(self, 1)
            for target, old in reversed(self._overwritten):
                if flow.storages[target] in flow.outlasting:
                    self.tensors[target].data.copy_(old)
