"""Choosing between the compiled kernels and PyTorch."""

import torch
from torch import Tensor

from relode.errors import InputError, suggest
from relode.ode.failures import is_traced
from relode.ode.fields.dense import DenseField
from relode.ode.solvers import Adaptive, Solver
from relode.ode.stepping import Scheme

BACKENDS = ("auto", "torch", "fused")
# Past this many weights at one node, PyTorch's matrix products are the faster: the kernels' sums outgrow the cache.
MOST_FUSED_WEIGHTS = 10_000 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 5000


def check_backend(backend: str, solver: Solver, gradient: str = "direct") -> None:
    if backend not in BACKENDS:
        raise InputError(f"'{backend}' is not a backend. {suggest(backend, BACKENDS)}")
    if backend == "fused" and isinstance(solver, Adaptive):
        raise _refusal("the kernels take fixed steps, and the solver is adaptive")
    if backend == "fused" and gradient == "adjoint":
        raise _refusal("the kernels give the exact discrete gradient, not the continuous adjoint")


def use_kernels(backend: str, scheme: Scheme, y0: Tensor, each: bool = False) -> bool:
    """For the derivatives of `each` sample the kernels win at any width: no matrix product is shared."""
    if backend == "torch":
        return False
    obstacle = _obstacle(scheme, y0)
    if backend == "fused" and obstacle:
        raise _refusal(obstacle)
    if obstacle or each or backend == "fused":
        return not obstacle
    return scheme.field.chain.weights <= MOST_FUSED_WEIGHTS  # type: ignore[attr-defined]


def _obstacle(scheme: Scheme, y0: Tensor) -> str | None:
    field = scheme.field
    if not isinstance(field, DenseField):
        return f"the kernels know only the built-in dense fields, not {type(field).__name__}"
    for method in ("forward", "evaluate", "velocity"):
        if method in field.__dict__ or getattr(type(field), method) is not getattr(DenseField, method):
            return f"{type(field).__name__} overrides {method}"
    if field._forward_hooks or field._forward_pre_hooks or field._backward_hooks or field._backward_pre_hooks:
        return "the field has hooks, which the kernels would not call"
    if not y0.is_cpu:
        return f"the kernels run on the CPU, and the state is on {y0.device}"
    if y0.dtype not in (torch.float32, torch.float64):
        return f"the kernels take float32 and float64, not {y0.dtype}"
    if scheme.drive is not None and scheme.drive.coefficients.requires_grad:
        return "the kernels give no gradient for the inputs"
    if scheme.grid.points.shape[1] > 1 and y0.ndim != 2:
        return "with times of their own, the kernels need a state of shape (batch, width)"
    if y0.numel() == 0 or len(scheme.grid) == 0:
        return "there is nothing to solve"
    if is_traced():
        return "the kernels cannot be traced by torch.func, forward-mode autograd or the compiler"
    return None


def _refusal(obstacle: str) -> InputError:
    return InputError(f"backend=fused cannot be used: {obstacle}. Use backend=auto.")
