"""What computing a loss may change beside its gradient, so that it can be computed again as if for the first time."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def random_state() -> dict[str, Any]:
    """Of the global generators, in the tensors and plain containers that a checkpoint takes."""
    numpy_state: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


class Snapshot:
    """The global generators, and of a module and all within it: the attributes, the entries of those that are lists
    or dicts, the values of tensors that are no weights, and the states of generators."""

    def __init__(self, module: nn.Module) -> None:
        self.random = random_state()
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[tuple[Tensor, Tensor]] = []
        self.generators: list[tuple[Any, Any]] = []
        for part in module.modules():
            self.containers.append((vars(part), dict(vars(part))))
            for value in [*vars(part).values(), *part.buffers(recurse=False)]:
                self._keep(value)

    def restore(self) -> None:
        set_random_state(self.random)
        for container, entries in self.containers:
            container.clear()
            if isinstance(container, list):
                container.extend(entries)
            else:
                container.update(entries)
        for tensor, values in self.tensors:
            if not torch.equal(tensor, values):
                tensor.data = values.clone()
        for generator, state in self.generators:
            if isinstance(generator, torch.Generator):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state

    def _keep(self, value: Any) -> None:
        if isinstance(value, list | dict):
            self.containers.append((value, value.copy()))
        elif type(value) is Tensor and value.layout is torch.strided and not value.requires_grad:
            self.tensors.append((value, value.clone()))
        elif isinstance(value, torch.Generator):
            self.generators.append((value, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self.generators.append((value, value.bit_generator.state))
