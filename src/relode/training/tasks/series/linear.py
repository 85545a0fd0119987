"""The linear ODE x′ = A·x + B·u + c: the start of every fit, and the baseline that it has to beat."""

import numpy as np
import torch
from torch import Tensor

from relode.models.numerics import Numerics
from relode.models.series_state import Member, continuity, settle
from relode.ode.fields import MLPField
from relode.optim.objective import assign, flatten, trainable
from relode.optim.shooting import Decay, Shooting, Tracks

DELAY = 0.7  # between the hidden states' first guesses, in time units


def delayed(tracks: Tracks, latent: int) -> np.ndarray:
    """A first guess of the state at every row: the outputs, then their values a little later."""
    outputs = tracks.outputs.shape[1]
    copies = [tracks.bridged(DELAY * copy) for copy in range(-(-latent // outputs) + 1)]
    return np.concatenate(copies, axis=1)[:, : outputs + latent]


def _regressed(tracks: Tracks, states: np.ndarray, step: float) -> np.ndarray:
    """(A, B, c) by least squares on the trapezoidal rule, with A's eigenvalues moved to where rk4 is stable."""
    gaps, width = np.diff(tracks.times)[:, None], states.shape[1]
    usable = (gaps[:, 0] > 0) & ~np.isin(np.arange(len(gaps)), tracks.lasts)
    middle = np.column_stack([(states[1:] + states[:-1]) / 2, tracks.inputs[:-1], np.ones(len(gaps))])[usable]
    slopes, weights = np.diff(states, axis=0)[usable] / gaps[usable], gaps[usable] / (1 + gaps[usable] ** 2)
    gram = middle.T @ (weights * middle)
    gram += 1e-4 * (weights.sum() + 1) * np.eye(len(gram))
    matrix = np.linalg.solve(gram, middle.T @ (weights * slopes)).T
    rates, modes = np.linalg.eig(matrix[:, :width])
    tamed = (-np.abs(rates.real) + 1j * rates.imag) / np.maximum(np.abs(rates) * step, 1)
    matrix[:, :width] = (modes * tamed @ np.linalg.pinv(modes)).real
    return matrix


class Linear:
    """The fit to `tracks` by multiple shooting on windows of growing `lengths`, always with Gauss-Newton."""

    def __init__(
        self, tracks: Tracks, latent: int, lengths: list[int], numerics: Numerics, step: float
    ) -> None:
        guess, like = delayed(tracks, latent), tracks.like
        width, inputs = guess.shape[1], tracks.inputs.shape[1]
        with torch.random.fork_rng([]):
            self.member = Member(MLPField(width, [], inputs=inputs), width, inputs).to(like)
        field, matrix = self.member.field, _regressed(tracks, guess, step)
        weights = trainable(field)
        assign(weights, like.new_tensor(np.append(matrix[:, :-1], matrix[:, -1])))
        self.states, self.variance = like.new_tensor(guess), 1.0
        for windows in dict.fromkeys(map(tracks.windows, lengths)):
            before = flatten(weights)
            # A faint pull towards the last fit holds the hidden states' coordinates, which the data leave free.
            rates = torch.full_like(before, 0.01 * self.variance / tracks.cells)
            decay = Decay(rates, before, torch.zeros_like(before, dtype=torch.bool))
            starts = self.states[windows.firsts]
            objective = Shooting(field, windows, starts, numerics, continuity(windows.length), decay)
            if not settle(objective, steps=30) < 10:
                assign(weights, before)
                break
            self.states = windows.states(field, objective.starts, numerics)
            self.variance = misfit(self.states, tracks)

    @property
    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(A, B) and c."""
        matrix, bias = trainable(self.member.field)
        return matrix.detach(), bias.detach()


def misfit(states: Tensor, tracks: Tracks) -> float:
    """The mean squared error of the outputs, which is never quite zero."""
    errors = states[:, : tracks.outputs.shape[1]].cpu().numpy() - tracks.outputs
    return float(np.nansum(errors**2)) / max(tracks.cells, 1) + 1e-14
