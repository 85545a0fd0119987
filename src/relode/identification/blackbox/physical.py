"""A user's own equations: the scales of their hidden states, and a first guess of all states."""

import math

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError
from relode.identification.blackbox.member import frozen, minimise
from relode.identification.blackbox.units import Physical
from relode.naming import more_steps
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep
from relode.optim.least_squares.shooting import Decay, Shooting, Tracks, windows_of
from relode.optim.objective import assign, flatten, trainable

EULER = FixedStep("euler")


def first_states(field: Physical, tracks: Tracks) -> Tensor:
    """The outputs as measured, and hidden states at zero."""
    outputs = tracks.like.new_tensor(tracks.bridged())
    return torch.nn.functional.pad(outputs, (0, len(field.units.output_scales) - outputs.shape[1]))


def hidden_scales(field: Physical, tracks: Tracks) -> list[float]:
    """For each hidden state, the change that moves the outputs by their deviation within a time unit."""
    rows = np.linspace(0, len(tracks) - 1, 64).astype(int)
    states, outputs = first_states(field, tracks)[rows], tracks.outputs.shape[1]
    inputs = tracks.like.new_tensor(tracks.inputs[rows]) if tracks.inputs.size else None
    field.check(states, inputs)
    times = tracks.like.new_tensor(tracks.times[rows, None])
    jacobian = torch.autograd.functional.jacobian(lambda x: field(times, x, inputs).sum(0), states)
    influence = jacobian.nan_to_num(0, 0, 0).square().mean(1).sqrt()
    scales, known = influence.new_ones(states.shape[1]), torch.arange(states.shape[1]).to(states) < outputs
    # A state that acts only through other hidden states takes its scale from theirs.
    for _ in range(states.shape[1] - outputs):
        effect = (influence[known] / scales[known, None]).amax(0)
        found = ~known & (effect > 0)
        scales[found], known = 1 / effect[found], known | found
    return scales[outputs:].tolist()


def start_equations(
    field: Physical, tracks: Tracks, length: int, integrator: Integrator
) -> tuple[Tensor, float]:
    """A first guess of the state at every row, and its error.

    Parameters too far off to solve with are first matched to the data's slopes by single Euler steps, which
    cannot blow up.
    """
    weights, guess = trainable(field), first_states(field, tracks)
    given, windows = flatten(weights), windows_of(tracks, length)

    def fitted(states: Tensor) -> tuple[float, Tensor]:
        with frozen(field):
            objective = Shooting(field, windows, states[windows.firsts], integrator, 1.0)
            loss = minimise(objective, steps=3)
        return loss, windows.states(field, objective.starts, integrator) if loss < math.inf else states

    loss, states = fitted(guess)
    if loss > 0.1:
        short = windows_of(tracks, 1)
        decay = Decay(torch.zeros_like(given), given, torch.ones_like(given, dtype=torch.bool))
        slopes = Shooting(field, short, guess[short.firsts], Integrator(EULER), 0.1, decay)
        if minimise(slopes, steps=30) < math.inf:
            matched, better = fitted(short.states(field, slopes.starts, Integrator(EULER)))
            if matched < loss:
                return better, min(matched, 0.1)
        assign(weights, given)
    if loss == math.inf:
        raise InputError(
            "The field's solution is not finite at its initial parameters, even over a few rows. Start them nearer "
            f"the truth, check for division by zero, or take {more_steps()}."
        )
    return states, min(loss, 0.1)
