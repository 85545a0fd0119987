"""The linear ODE x′ = A·x + B·u + c: the start of every fit, and the baseline that it has to beat."""

import numpy as np
import torch
from torch import Tensor

from relode.identification.blackbox.member import Member, continuity, minimise
from relode.identification.linear_algebra import stabilised
from relode.ode.fields import MLPField
from relode.ode.integrator import Integrator
from relode.ode.own_defaults import OwnDefaults
from relode.optim.least_squares.shooting import Decay, Shooting, Tracks, windows_of
from relode.optim.objective import assign, flatten, trainable

DELAY = 0.7  # between the hidden states' first guesses, in time units
GROWTH = 10  # e-foldings within a record; no measured signal grows by more


def delayed(tracks: Tracks, latent: int) -> np.ndarray:
    """A first guess of the state at every row: the outputs, then their values a little later."""
    outputs = tracks.outputs.shape[1]
    copies = [tracks.bridged(DELAY * copy) for copy in range(-(-latent // outputs) + 1)]
    return np.concatenate(copies, axis=1)[:, : outputs + latent]


def _regressed(tracks: Tracks, states: np.ndarray) -> np.ndarray:
    """(A, B, c) by least squares on the trapezoidal rule."""
    gaps = np.diff(tracks.times)[:, None]
    usable = (gaps[:, 0] > 0) & ~np.isin(np.arange(len(gaps)), tracks.lasts)
    middle = np.column_stack([(states[1:] + states[:-1]) / 2, tracks.inputs[:-1], np.ones(len(gaps))])[usable]
    slopes, weights = np.diff(states, axis=0)[usable] / gaps[usable], gaps[usable] / (1 + gaps[usable] ** 2)
    gram = middle.T @ (weights * middle)
    gram += 1e-4 * (weights.sum() + 1) * np.eye(len(gram))
    return np.linalg.solve(gram, middle.T @ (weights * slopes)).T


def _whitened(matrix: np.ndarray, states: np.ndarray, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The same ODE in hidden coordinates that have unit variance and are uncorrelated with the outputs.

    The data leave those coordinates free, and a fit shrinks them, since that makes jumps between windows cheap.
    """
    width = len(matrix)
    if width == outputs:
        return matrix, states
    known = np.column_stack([states[:, :outputs], np.ones(len(states))])
    explained = np.linalg.lstsq(known, states[:, outputs:], rcond=1e-3)[0]
    rest = states[:, outputs:] - known @ explained
    variances, axes = np.linalg.eigh(rest.T @ rest / len(rest))
    stretch = axes / np.sqrt(np.maximum(variances, 0) + 1e-3) @ axes.T
    change, shift = np.eye(width), np.zeros(width)
    change[outputs:] = stretch @ np.column_stack([-explained[:-1].T, np.eye(width - outputs)])
    shift[outputs:] = -stretch @ explained[-1]
    moved = change @ matrix
    moved[:, :width] = moved[:, :width] @ np.linalg.inv(change)
    moved[:, -1] -= moved[:, :width] @ shift
    return moved, states @ change.T + shift


class Linear:
    """The fit to `tracks` by multiple shooting on windows of growing `lengths`, always with Gauss-Newton."""

    def __init__(
        self, tracks: Tracks, latent: int, lengths: list[int], integrator: Integrator, step: float
    ) -> None:
        states, like, outputs = delayed(tracks, latent), tracks.like, tracks.outputs.shape[1]
        width, inputs = states.shape[1], tracks.inputs.shape[1]
        with OwnDefaults(like.dtype, torch.Generator()):  # Its weights are set below, and draw on no seed.
            self.member = Member(MLPField(width, [], inputs=inputs), width, inputs).to(like)
        # The error on the longest windows, and on the shortest.
        field, self.variance, self.first_variance = self.member.field, 1.0, 0.1
        weights, span = (
            trainable(field),
            float((tracks.times[tracks.lasts] - tracks.times[tracks.firsts]).max()),
        )

        def put(matrix: np.ndarray) -> Tensor:
            assign(weights, like.new_tensor(np.append(matrix[:, :-1], matrix[:, -1])))
            return flatten(weights)

        matrix, states = _whitened(stabilised(_regressed(tracks, states), 0, 1 / step), states, outputs)
        for windows in dict.fromkeys(windows_of(tracks, length) for length in lengths):
            anchor = put(stabilised(matrix, GROWTH / (span or 1), 2 / step))
            # A faint pull towards the last fit holds what the data leave free.
            rates = torch.full_like(anchor, self.variance / tracks.cells)
            decay = Decay(rates, anchor, torch.zeros_like(anchor, dtype=torch.bool))
            starts = like.new_tensor(states[windows.firsts])
            objective = Shooting(field, windows, starts, integrator, continuity(windows.length), decay)
            if not minimise(objective, steps=20, tolerance=3e-3) < 10:
                break
            fitted = windows.states(field, objective.starts, integrator)
            self.variance = misfit(fitted, tracks)
            self.first_variance = min(self.variance, self.first_variance)
            matrix = torch.cat([weights[0][0], weights[1].T], 1).numpy(force=True).astype(np.float64)
            matrix, states = _whitened(matrix, fitted.cpu().numpy().astype(np.float64), outputs)
        put(stabilised(matrix, GROWTH / (span or 1), 2.5 / step))
        self.states = like.new_tensor(states)

    @property
    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(A, B) and c."""
        matrix, bias = trainable(self.member.field)
        return matrix.detach(), bias.detach()


@np.errstate(over="ignore")
def misfit(states: Tensor, tracks: Tracks) -> float:
    """The mean squared error of the outputs, which is never quite zero."""
    errors = tracks.shown(states) - tracks.outputs
    return float(np.nansum(errors**2)) / max(tracks.cells, 1) + 1e-14
