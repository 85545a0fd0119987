"""Double precision and random first weights for one fit, without touching PyTorch's defaults, which all threads share."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These take the default dtype unless their arguments say otherwise.
FACTORIES = frozenset(
    getattr(torch, name)
    for name in ("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros")
)
INITIALISERS = frozenset((torch.Tensor.normal_, torch.Tensor.uniform_))


class OwnDefaults(TorchFunctionMode):
    """Within it, and in this thread alone, new tensors of floats are in `dtype`, and `generator` draws first weights."""

    def __init__(self, dtype: torch.dtype, generator: torch.Generator) -> None:
        super().__init__()
        self.dtype, self.generator = dtype, generator

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in INITIALISERS and keywords.get("generator") is None:
            keywords = keywords | {"generator": self.generator}
        result = function(*arguments, **keywords)
        if function in FACTORIES and keywords.get("dtype") is None:
            is_given = bool(arguments) and hasattr(arguments[0], "dtype")
            if result.is_floating_point() and result.dtype != self.dtype and not is_given:
                return function(*arguments, **keywords | {"dtype": self.dtype})
        return result
