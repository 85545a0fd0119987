"""The exact discrete gradient in O(√steps) memory: keep every √steps-th state, and recompute between them."""

import bisect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.ode.adaptive import Route
from relode.ode.captured import Captured, pull_back, refuse_second_derivatives
from relode.ode.solvers import Stats
from relode.ode.stepping import Field, Scheme, integrate


class Section(NamedTuple):
    """`run(field, carried)` gives a stack, whose first `outputs` entries are outputs and whose last `carried`
    go to the next section. What is carried starts with the state."""

    run: Callable[[Field, Tensor], Tensor]
    outputs: int
    carried: int = 1


def section_length(steps: int) -> int:
    return math.isqrt(max(steps - 1, 0)) + 1


def fixed_sections(scheme: Scheme) -> Iterator[Section]:
    def run(section: Scheme, field: Field, carried: Tensor) -> Tensor:
        return integrate(section._replace(field=field), carried[0])

    steps, outputs = len(scheme.grid), scheme.grid.outputs
    for first in range(0, steps, section_length(steps)):
        last = min(first + section_length(steps), steps)
        own = outputs[(outputs > first) & (outputs <= last)]
        yield Section(partial(run, scheme.section(first, last, np.union1d(own, [last]))), len(own))


def adaptive_sections(route: Route) -> Iterator[Section]:
    """Sections that repeat the steps which `route` has taken.

    A step starts from the last slope of the one before, which for adaptive_heun is not the field's value at
    the state. So that slope is carried too.
    """

    def run(index: int, places: list[float], knots: list[float], field: Field, carried: Tensor) -> Tensor:
        route.field = field
        states = route.cross(index, carried[0], places, knots, carried[1] if places[0] else None)
        return torch.cat([states, route.stepper.last_slope[None]])

    taken = [route.knots[route.key(index)] for index in range(len(route.legs))]
    length = section_length(sum(map(len, taken)))
    for index, (leg, knots) in enumerate(zip(route.legs, taken, strict=True)):
        for first in range(0, len(knots), length):
            start, part = knots[first - 1] if first else 0.0, knots[first : first + length]
            own = leg.outputs[bisect.bisect(leg.outputs, start) : bisect.bisect(leg.outputs, part[-1])]
            yield Section(partial(run, index, sorted({start, *own, part[-1]}), part), len(own), 2)


def solve_in_sections(field: Captured, sections: list[Section], y0: Tensor, stats: Stats) -> Tensor:
    states, carried = [y0[None]], y0[None]
    for section in sections:
        reached = _Recomputed.apply(field, section, stats, carried, *field.weights)
        states.append(reached[: section.outputs])
        carried = reached[-section.carried :]
    return torch.cat([part for part in states if len(part)])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, field: Captured, section: Section, stats: Stats, state: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.field, ctx.section, ctx.stats, ctx.device = field, section, stats, state.device
        # A field with dropout must draw the same numbers again.
        ctx.random = torch.get_rng_state(), torch.cuda.get_rng_state(state.device) if state.is_cuda else None
        ctx.save_for_backward(state, *weights)
        return section.run(field.field, state)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("checkpoint")
        state, field = ctx.saved_tensors[0].detach().requires_grad_(), ctx.field.current()

        def counted(*arguments: Tensor) -> Tensor:
            ctx.stats.backward_evaluations += 2  # the value again, and its product
            return field(*arguments)

        with torch.random.fork_rng([ctx.device] if state.is_cuda else []), torch.enable_grad():
            torch.set_rng_state(ctx.random[0])
            if state.is_cuda:
                torch.cuda.set_rng_state(ctx.random[1], ctx.device)
            reached = ctx.section.run(counted, state)
        return (None, None, None, *pull_back(reached, [state, *ctx.field.weights], cotangent))
