"""What PyTorch offers only under private names. tests/test_internals.py says when one has moved."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

MODULE_CALL = nn.Module._call_impl.__code__  # runs at every call of a module
NATIVE_FUNCTIONS = torch._C._nn  # what those of torch.nn.functional call
SET_GRAD_ENABLED = torch._C._set_grad_enabled  # what a function mode sees of no_grad
EXTENSION_FILE = torch._C.__file__  # the library that links to PyTorch's OpenMP
is_profiled = torch.autograd._profiler_enabled
# It is off within an autograd.Function, and in inference mode.
has_forward_mode = torch._C._is_fwd_grad_enabled
next_node_number = torch._C._autograd._get_sequence_nr  # Autograd numbers its nodes as it makes them.


def is_traced() -> bool:
    """Whether tensors are stand-ins (under vmap, jvp or export), whose values cannot be looked at."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.compiler.is_compiling()
    )


def is_transformed() -> bool:
    """Whether this runs within a function of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def has_storage(tensor: Tensor) -> bool:
    """A batched cotangent has none."""
    return torch._C._has_storage(tensor)


def was_written(tensor: Tensor) -> bool:
    """Whether an operation has changed it in place, as far as that is known."""
    return not tensor.is_inference() and tensor._version > 0


def is_older(tensor: Tensor, node_number: int) -> bool:
    """Whether a tensor that requires a gradient is a leaf, or was computed before that node."""
    if tensor.grad_fn:
        return tensor.grad_fn._sequence_nr() < node_number
    # A view that was taken without a gradient still claims to need one.
    return tensor._base is None or not tensor._base.requires_grad


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The very dictionary that autograd reads."""
    return tensor._backward_hooks


def has_hooks(module: nn.Module) -> bool:
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The very dictionaries that hold its parameters, buffers and submodules."""
    own = vars(module)
    return own["_parameters"], own["_buffers"], own["_modules"]


def with_parameters(module: nn.Module, weights: dict[str, Tensor]) -> AbstractContextManager:
    """`functional_call`, for more than one call."""
    return _reparametrize_module(module, weights, tie_weights=True)


def uncompiled() -> AbstractContextManager:
    """While a field is watched, a `torch.compile`d layer in it runs as it is, or Dynamo would compile the watcher too.

    No layer is compiled unless Dynamo has been loaded, which takes seconds.
    """
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
