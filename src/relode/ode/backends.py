"""Choosing between the compiled kernels and PyTorch, for `solve` and for torchdiffeq's functions alike."""

import os
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from relode.compiler.graph.field import GraphField, Unguarded
from relode.compiler.graph.module import GraphModule, module_field
from relode.compiler.internals import is_traced
from relode.compiler.tracing.recorded import Recording
from relode.errors import InputError, suggest
from relode.ode import costs
from relode.ode.arguments import controls_in
from relode.ode.eager.engine import EagerEngine
from relode.ode.eager.independence import check_rows_are_independent
from relode.ode.fields.base import ControlledField
from relode.ode.fields.chain import chain_field, is_plain, is_unchanged
from relode.ode.fields.conv import ConvField
from relode.ode.methods.engine import Engine, Procedure
from relode.ode.methods.radau import MOST_COUPLED
from relode.ode.problem import Problem, Scheme, checked
from relode.ode.solvers import Stats
from relode.ode.tuples import Adapter
from relode.timing import off_the_clock

if TYPE_CHECKING:
    from relode.ode.cpu.linear import FusedJacobian

BACKENDS = ("auto", "torch", "fused")
# Numba's own switch, read here so that choosing PyTorch need not load Numba.
IS_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
TOO_WIDE = "the field is so large that PyTorch is the better engine"
TOO_SHORT = "the solve is too short to repay a recording of the field"
UNGUARDED = "the field met an index out of range, an integer that its floats cannot hold, or a NaN"
WRAPS_A_CONTROL = "the field wraps or changes a built-in one whose weights have several nodes"


class Choice(NamedTuple):
    """The field for the kernels, or the `reason` why PyTorch is to run. `recording` holds the first evaluation."""

    field: GraphField | None
    reason: str | None = None
    recording: Recording | None = None
    reads_time: bool = False

    def settle(self, backend: str, stats: Stats | None = None) -> "Choice":
        if backend == "fused" and self.reason:
            raise InputError(f"backend=fused cannot be used: {self.reason}. Use backend=auto.")
        if self.reason and self.recording:
            self.recording.hand_over()
        if self.field is not None:
            _load_kernels()
        if stats is not None:
            stats.backend, stats.reason = "torch" if self.reason else "fused", self.reason
        return self

    def jacobian(self, scheme: Scheme, y0: Tensor) -> "FusedJacobian | None":
        """The kernels' derivatives of a fixed-step solve, unless PyTorch is to run."""
        if self.field is None:
            return None
        from relode.ode.cpu.linear import FusedJacobian

        return FusedJacobian(self.field, scheme, y0)

    def engine(self, scheme: Scheme, stats: Stats) -> Engine:
        problem = scheme.problem
        if self.field is None:
            if problem.own_steps:
                check_rows_are_independent(scheme)
            return EagerEngine.of(problem, stats, self.recording)
        from relode.ode.cpu.engine import FusedEngine

        reads_time = self.recording.reads_time if self.recording else self.reads_time
        return FusedEngine.of(self.field, problem, stats, reads_time, scheme.tableau.is_implicit)


def run(problem: Problem, procedure: Procedure, backend: str, stats: Stats) -> Tensor:
    """The states at the outputs, from the engine that `backend` and the field allow."""
    schemes = [Scheme(problem, stepper.grid, stepper.tableau) for stepper in procedure.steppers]
    choice, counted = choose(backend, problem, schemes).settle(backend, stats), stats.forward_evaluations
    try:
        return choice.engine(schemes[0], stats).solve(procedure)
    except Unguarded:
        assert choice.field is not None
        choice.field.uncount()
        stats.forward_evaluations = counted
    in_pytorch = Choice(None, UNGUARDED, choice.recording).settle(backend, stats)
    return in_pytorch.engine(schemes[0], stats).solve(procedure)


@cache
def _load_kernels() -> None:
    """They bring Numba, which a solve in PyTorch does without."""
    with off_the_clock():
        for name in ("engine", "linear", "repeated"):
            import_module(f"relode.ode.cpu.{name}")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"'{backend}' is not a backend. {suggest(backend, BACKENDS)}")


def choose(backend: str, problem: Problem, schemes: Sequence[Scheme], at_any_width: bool = False) -> Choice:
    """For a solve by `schemes[0]`, and perhaps an adjoint by the second. Where each sample has derivatives of its
    own, the kernels win `at_any_width`, since no matrix product is shared."""
    is_implicit = schemes[0].tableau.is_implicit
    choice = _choose(backend, problem, schemes, at_any_width or is_implicit)
    if is_implicit and choice.field is not None and problem.y0.numel() > choice.field.samples * MOST_COUPLED:
        return Choice(
            None, f"over {MOST_COUPLED:,} entries of the state may act on each other", choice.recording
        )
    return choice


def _choose(backend: str, problem: Problem, schemes: Sequence[Scheme], at_any_width: bool) -> Choice:
    field, y0, scheme = problem.field, problem.y0, schemes[0]
    reason = "backend=torch was asked for" if backend == "torch" else _obstacle(problem, schemes)
    at_any_width |= backend == "fused"
    inputs = None if problem.drive is None else problem.drive.coefficients
    if is_unchanged(field):
        if reason is None and not at_any_width and not costs.suits_chain(field.chain, y0):
            reason = TOO_WIDE
        return Choice(None, reason) if reason else Choice(chain_field(field, y0, inputs))
    is_open = reason is None and problem.time_dtype is None
    if is_open and isinstance(field, GraphModule) and is_plain(field, GraphModule, "forward"):
        own, reads_time = module_field(field, y0, inputs)
        return Choice(own, reads_time=reads_time)
    if type(field) is ConvField:
        return Choice(None, reason or "the kernels have no convolutions")
    if (
        reason is None
        and not at_any_width
        and not scheme.tableau.error
        and scheme.evaluations <= costs.MOST_UNRECORDED
    ):
        reason = TOO_SHORT
    if is_traced() or not len(scheme.grid) or not y0.numel() or (reason and not scheme.tableau.error):
        return Choice(None, reason)
    # An adaptive solver also needs to know whether the field reads the time.
    time, arguments = scheme.arguments(0, 0.0, y0, {})
    recording = Recording(
        field=field.field if isinstance(field, Adapter) else field,
        call=partial(time.call, field),
        arguments=arguments,
        parts=problem.shapes or [tuple(y0.shape)],
        watched=reason is None,
    )
    checked(recording.value, y0)
    if reason is None and any(
        isinstance(each, ControlledField) and each.control.nodes > 1 for each in time.memo
    ):
        reason = WRAPS_A_CONTROL
    if reason is None and problem.time_dtype is not None and recording.reads_time:
        reason = f"{y0.dtype} cannot tell the times apart"
    return Choice(None, reason, recording) if reason else _recorded_choice(recording, y0, at_any_width)


def choose_for_jacobian(backend: str, scheme: Scheme, y0: Tensor, each: bool) -> Choice:
    """For the derivatives of `each` row of y0 on its own, the kernels' samples must lie within the rows."""
    with torch.enable_grad():
        choice = choose(backend, scheme.problem._replace(y0=y0), [scheme], each)
    field = choice.field
    if field is not None and field.own is not None and field.own.requires_grad:
        return Choice(
            None, "the kernels' Jacobians have no columns for a weight that differs between samples"
        )
    if field is not None and each and (field.layout is not None or field.samples % len(y0)):
        return Choice(None, "the field's samples interact")
    return choice


def _recorded_choice(recording: Recording, y0: Tensor, insists: bool) -> Choice:
    work = recording.analysis.work
    found = recording.graph_field(insists) if insists or work.weights <= costs.MOST_PRODUCTS else TOO_WIDE
    if isinstance(found, str):
        return Choice(None, found, recording)
    if insists or costs.suits_graph(found.graph, found.samples, work, y0.dtype):
        return Choice(found, None, recording)
    return Choice(None, TOO_WIDE, recording)


def _state_obstacle(y0: Tensor) -> str | None:
    if not y0.is_cpu:
        return f"the kernels run on the CPU, and the state is on {y0.device}"
    if y0.dtype not in (torch.float32, torch.float64):
        return f"the kernels take float32 and float64, not {y0.dtype}"
    if is_traced() or torch.jit.is_tracing():
        return "the kernels cannot be traced by torch.func, forward-mode autograd or the compiler"
    if IS_JIT_DISABLED:
        return "NUMBA_DISABLE_JIT is set"
    if type(y0) not in (Tensor, torch.nn.Parameter) or y0.layout is not torch.strided:
        return "the state is sparse, or of a subclass of Tensor"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return "there is nothing to solve" if y0.numel() == 0 else None


def _obstacle(problem: Problem, schemes: Sequence[Scheme]) -> str | None:
    grid = schemes[0].grid
    if reason := _state_obstacle(problem.y0):
        return reason
    if len(grid) == 0:
        return "there is nothing to solve"
    if any(scheme.tableau.is_implicit for scheme in schemes[1:]):
        return "radau5 solves the adjoint equation in PyTorch"
    if (problem.own_steps or grid.points.shape[1] > 1) and problem.y0.ndim != 2:
        return "with times or steps of their own, the kernels need a state of shape (batch, width)"
    if grid.points.shape[1] > 1:
        is_adaptive = any(scheme.tableau.error for scheme in schemes)
        if is_adaptive and any(
            control.kind == "piecewise_constant" for control in controls_in(problem.field)
        ):
            return "with times of their own, adaptive steps on the kernels cannot follow weights that jump"
    return None
