"""The gradient of typed equations across their switches.

Where an inequality g(t, y, θ) > 0 flips at the time τ, the slope jumps from f⁻ to f⁺. Backpropagation sees neither,
but a change that moves τ by δτ = −δg / ġ moves the state after it by (f⁻ − f⁺)·δτ. So the backward pass solves again,
each sample alone and with tight tolerances, and adds that term after each flip: a jump of size zero, with a gradient.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.compiler.graph.module import GraphModule
from relode.compiler.internals import is_traced
from relode.compiler.tracing.scope import Scope
from relode.errors import InputError, SolveError
from relode.ode.backends import choose, run
from relode.ode.drive import Drive
from relode.ode.eager.products import flat, pull_back
from relode.ode.methods.engine import Procedure
from relode.ode.methods.grid import Grid, make_grid
from relode.ode.methods.pairs import PAIRS
from relode.ode.methods.step_control import StepControl
from relode.ode.methods.steppers import AdaptiveStepper, FixedStepper
from relode.ode.problem import Problem, Scheme, trainable
from relode.ode.solvers import Stats
from relode.ode.tuples import Adapter

# The steps close in on a jump of the slope until its effect is within these, relative to each state's size.
RTOL, ATOL, BUDGET = 1e-10, 1e-12, 100_000.0
TABLEAU = PAIRS["dopri5"]
HALVINGS = 50  # of a step, down to round-off
MOST_FLIPS = 1000  # of one sample. More are a state that is caught on a switch.
NEGLIGIBLE = 1e-7  # a share of the slope, or of the rate at which a switch is approached
DIFFERENCE = 1e-6  # the share of an interval over which a switch's own rate is taken

# The modules that have switches. While there is none, no field need be searched for one.
SWITCHING: "weakref.WeakSet[GraphModule]" = weakref.WeakSet()


def with_switches(states: Tensor, problem: Problem, times: np.ndarray) -> Tensor:
    """The states of a solve at `times`, with a backward pass that allows for the field's switches if it has any."""
    if not SWITCHING or not (states.requires_grad or is_traced()):
        return states
    field: Any = problem.field.field if isinstance(problem.field, Adapter) else problem.field
    if not isinstance(field, GraphModule) or field not in SWITCHING or is_traced():
        return refusing_switches(states, field)
    weights = [weight for weight in field.parameters() if weight.requires_grad]
    return _Across.apply((problem._replace(field=field), times), states, problem.y0.clone(), *weights)


def refusing_switches(result: Any, field: Any) -> Any:
    """For a solve in which no switch can be followed."""
    if not SWITCHING or not any(module in SWITCHING for module in Scope.of(field).modules):
        return result
    if is_traced():
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise _refusal("under torch.func or in forward mode")
        return result

    def refuse(_: Tensor) -> None:
        raise _refusal(
            "within another field, for times that need a gradient, or with torchdiffeq's own steps"
        )

    for part in _tensors_in(result):
        if part.requires_grad:
            part.register_hook(refuse)
    return result


def _tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    else:
        for part in result:
            yield from _tensors_in(part)


def _refusal(where: str) -> InputError:
    return InputError(
        f"The equations have a switch that moves with the state or an unknown, and there is no gradient across it "
        f"{where}. Smooth it, as with tanh."
    )


class _Across(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, solve: tuple[Problem, np.ndarray], states: Tensor, y0: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.problem, ctx.times = solve
        ctx.save_for_backward(y0, *weights)
        return states.clone()

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor | None, ...]:
        y0, *weights = ctx.saved_tensors
        starts = y0.detach().reshape(-1, y0.shape[-1]).double().requires_grad_()
        paths = [_Path(*_one_sample(ctx.problem, ctx.times, starts, index)) for index in range(len(starts))]
        if not any(path.flips for path in paths):
            return None, cotangents, None, *[None] * len(weights)
        if torch.is_grad_enabled() or ctx.problem.trainable_inputs:
            raise _refusal("for second derivatives or for the inputs")
        with torch.enable_grad():
            states = torch.cat([path.states() for path in paths], dim=1)
        seeds = cotangents.reshape(states.shape).double()
        start, *found = torch.autograd.grad(states, [starts, *weights], seeds, materialize_grads=True)
        return None, None, start.reshape(y0.shape).to(y0), *found


def _one_sample(problem: Problem, times: np.ndarray, starts: Tensor, index: int) -> tuple[Problem, Grid]:
    """Its problem in float64, and the intervals between its outputs."""
    drive = None
    if problem.drive is not None:
        terms = problem.drive.coefficients.detach().double()
        terms = terms.reshape(*terms.shape[:2], -1, terms.shape[-1])
        drive = Drive(terms[:, :, index * terms.shape[2] // len(starts), None])
    column = index * times.shape[1] // len(starts)
    with torch.enable_grad():
        return Problem(problem.field, starts[index : index + 1], drive), make_grid(times[:, [column]])


class _Flip(NamedTuple):
    """In the step `step`, `place` of the way through it and at `state`, the switch `switch` flips."""

    step: int
    place: float
    state: Tensor
    switch: int
    shift: Tensor  # (f⁻ − f⁺) / ġ


class _Path:
    """One sample's accurate steps, and the `flips` in them at which the slope jumps."""

    def __init__(self, problem: Problem, intervals: Grid) -> None:
        self.problem, start = problem, problem.y0.detach()
        size = start.abs().max().item() or 1.0
        control = StepControl(RTOL, ATOL * size, budget=BUDGET, estimates_first_step=True)
        plain = problem._replace(y0=start)
        with torch.no_grad():
            scheme = Scheme(plain, intervals, TABLEAU)
            engine = choose("auto", plain, [scheme]).settle("auto").engine(scheme, Stats())
            try:
                self.steps = AdaptiveStepper(intervals, TABLEAU, control).run(engine, start, False).steps()
            except SolveError as error:
                raise _refusal(
                    f"where the state is stiff, or caught on the switch, as at t = {error.time:.6g}"
                ) from None
            ends = engine.march(self.steps.with_all_outputs(), TABLEAU, start).states
            self.slopes = Scheme(problem, self.steps, TABLEAU)
            self.distances = self.slopes.changed(field=problem.field._distances)  # type: ignore[attr-defined]
            self.flips = [
                flip
                for step in self._flipping_steps(ends)
                for flip in self._flips_in(step, ends[step], ends[step + 1])
            ]

    def states(self) -> Tensor:
        """At the outputs, with their graph."""
        state, first, every = self.problem.y0, 0, [self.problem.y0[None]]
        for last in sorted({*(flip.step + 1 for flip in self.flips), len(self.steps)}):
            section = self.steps.section(first, last, np.arange(first, last + 1))
            stepper = FixedStepper(section, TABLEAU, checks_stability=False)
            reached = run(self.problem._replace(y0=state), Procedure(stepper), "auto", Stats())
            state = reached[-1]
            for flip in (flip for flip in self.flips if flip.step + 1 == last):
                distance = self._distances(flip.step, flip.place, flip.state + (state - state.detach()))[
                    flip.switch
                ]
                state = state - flip.shift * (distance - distance.detach())
            every, first = [*every, reached[1:-1], state[None]], last
        return torch.cat(every)[self.steps.outputs.tolist()]

    def _flipping_steps(self, ends: Tensor) -> list[int]:
        """Each end is taken with its own step's inputs, since a switch that a held input flips does not move."""
        steps, field = self.steps, self.distances.field
        sides = []
        for times, states, fractions in (
            (steps.points[:-1], ends[:-1], steps.offsets),
            (steps.points[1:], ends[1:], steps.offsets + steps.shares),
        ):
            inputs = []
            if (drive := self.problem.drive) is not None:
                powers = states.new_tensor(fractions ** np.arange(drive.coefficients.shape[1]))
                inputs = [
                    torch.einsum("sk,skm->sm", powers, drive.coefficients[steps.intervals.tolist(), :, 0])
                ]
            sides.append(field(states.new_tensor(times), states[:, 0], *inputs).sign())
        found = (sides[0] != sides[1]).any(1).nonzero()[:, 0].tolist()
        if len(found) > MOST_FLIPS:
            raise _refusal(f"where it flips over {MOST_FLIPS:,} times, as when the state is caught on it")
        return found

    def _flips_in(self, step: int, start: Tensor, end: Tensor) -> Iterator[_Flip]:
        """They are found along the chord. If the slope jumps, the step is so short that this is the path."""

        def sides(place: float) -> Tensor:
            return self._distances(step, place, start.lerp(end, place)).sign()

        before, last = 0.0, sides(1.0)
        while not torch.equal(first := sides(before), last):
            after = 1.0
            for _ in range(HALVINGS):
                middle = (before + after) / 2
                before, after = (middle, after) if torch.equal(sides(middle), first) else (before, middle)
            switches = (sides(after) != first).nonzero()[:, 0].tolist()
            if flip := self._flip(
                step, (before, after), (start.lerp(end, before), start.lerp(end, after)), switches
            ):
                yield flip
            before = after

    def _flip(
        self, step: int, places: tuple[float, float], states: tuple[Tensor, Tensor], switches: list[int]
    ) -> _Flip | None:
        old, new = (
            self.slopes.evaluate(step, place, state, {}) for place, state in zip(places, states, strict=True)
        )
        if (old - new).abs().max() <= NEGLIGIBLE * torch.maximum(old.abs(), new.abs()).max():
            return None
        time = float(self.steps.points[step, 0])
        rates = self._rates(step, places[0], states[0], old)
        moves = [self._derivatives(step, places[0], states[0], switch) / rates[switch] for switch in switches]
        if not moves[0].isfinite().all():
            raise _refusal(f"where the state only touches it, as at t = {time:.6g}")
        if not all(torch.allclose(move, moves[0]) for move in moves):
            raise _refusal(f"where another flips at the same moment, as at t = {time:.6g}")
        return _Flip(step, places[0], states[0], switches[0], (old - new) / rates[switches[0]])

    def _rates(self, step: int, place: float, state: Tensor, slope: Tensor) -> Tensor:
        """ġ of each switch, along that slope. The step itself is too short for a difference."""
        steps = self.steps
        fraction, length = (
            steps.offsets[step] + place * steps.shares[step],
            steps.sizes[step, 0] / steps.shares[step, 0],
        )
        time = steps.points[step, 0] + place * steps.sizes[step, 0]

        def at(change: float) -> Tensor:
            moved, drive = state + change * length * slope, self.problem.drive
            inputs = [] if drive is None else [drive.at(int(steps.intervals[step]), fraction + change, moved)]
            return self.distances.field(moved.new_tensor(time + change * length), moved, *inputs)[0]

        return (at(DIFFERENCE) - at(-DIFFERENCE)) / (2 * DIFFERENCE * length)

    def _derivatives(self, step: int, place: float, state: Tensor, switch: int) -> Tensor:
        """Of g, by the state and the unknowns."""
        with torch.enable_grad():
            sources = [state := state.clone().requires_grad_(), *trainable(self.problem.field).values()]
            distance = self._distances(step, place, state)[switch]
            return flat(pull_back(distance, sources, torch.ones_like(distance)))

    def _distances(self, step: int, place: float, state: Tensor) -> Tensor:
        return self.distances.field(*self.distances.arguments(step, place, state, {})[1])[0]
