"""A user's own equations: their start, and the standard errors of their parameters."""

import math

import numpy as np
import torch
from torch import Tensor

from relode.errors import InputError, SolveError
from relode.identification.blackbox.member import frozen, minimise
from relode.identification.blackbox.units import Physical
from relode.models.refinement import Metrics
from relode.ode.integrator import Integrator
from relode.ode.solvers import FixedStep
from relode.optim.least_squares.shooting import Decay, Shooting, Tracks, windows_of
from relode.optim.objective import assign, flatten, trainable

MOST_REPORTED = 100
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
            "the truth, check for division by zero, or take more solver.steps."
        )
    return states, min(loss, 0.1)


def parameter_metrics(objective: Shooting, variance: float) -> Metrics:
    """Each parameter with its standard error, from σ²(JᵀJ)⁻¹ with the initial states free as well."""
    field, windows = objective.field, objective.windows
    assert isinstance(field, Physical)
    named = [(name, weight) for name, weight in field.equations.named_parameters() if weight.requires_grad]
    labels = [
        name if weight.numel() == 1 else f"{name}[{','.join(map(str, index))}]"
        for name, weight in named
        for index in np.ndindex(*weight.shape)
    ]
    if not labels:
        return {}
    if len(labels) > MOST_REPORTED:
        return {
            "parameters/warning": f"The field has more than {MOST_REPORTED} parameters, so none is listed."
        }
    values = flatten(weight for _, weight in named).tolist()
    freedom = windows.cells - len(labels) - len(windows.leading) * objective.starts.shape[1]
    errors = np.full(len(labels), np.inf)
    try:
        if freedom > 0 and math.isfinite((system := objective.linearise()).loss):
            noise = variance * windows.cells / freedom
            errors = (noise * _variances(system.information(), system.system.corner.diagonal()))[
                : len(labels)
            ] ** 0.5
    except (SolveError, torch.linalg.LinAlgError):
        pass
    metrics: Metrics = {}
    for label, value, error in zip(labels, values, errors.tolist(), strict=True):
        metrics[f"parameters/{label}"] = value
        metrics |= {f"standard_error/{label}": error} if math.isfinite(error) else {}
    if unknown := [label for label in labels if f"standard_error/{label}" not in metrics]:
        metrics["parameters/warning"] = (
            f"The data do not determine {', '.join(unknown)}: other values fit as well, so no standard error is "
            "given. Fix some parameters, or measure more."
        )
    return metrics


def _variances(information: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """The diagonal of the inverse, and inf for a parameter with a share in a direction that the data leave free."""
    sizes = np.sqrt(np.where(curvatures > 0, curvatures, 1))
    values, directions = np.linalg.eigh(information / sizes / sizes[:, None])
    is_free = values < 1e-10
    variances = (directions[:, ~is_free] ** 2 / values[~is_free]).sum(1) / sizes**2
    return np.where((directions[:, is_free] ** 2).sum(1) > 1e-4, np.inf, variances)
