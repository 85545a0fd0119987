"""The linear ODE x′ = A·x + B·u + c: the start of every fit, and the baseline that it has to beat."""

import numpy as np
import torch
from torch import Tensor

from relode.identification.blackbox.member import Member, continuity, minimise
from relode.identification.blackbox.subspace import Realisation
from relode.identification.linear_algebra import stabilised
from relode.ode.fields import MLPField
from relode.ode.integrator import Integrator
from relode.ode.own_defaults import OwnDefaults
from relode.optim.least_squares.shooting import Decay, OutputMap, Shooting, Tracks, windows_of
from relode.optim.least_squares.shooting.windows import as_array
from relode.optim.objective import assign, flatten, trainable

GROWTH = 10  # e-foldings within a record; no measured signal grows by more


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
    """The fit to `tracks` by multiple shooting on windows of growing `lengths`, always with Gauss-Newton.

    `variance` is its error on the longest windows, and `first_variance` that on the shortest.
    """

    def __init__(
        self,
        tracks: Tracks,
        start: Realisation,
        has_feedthrough: bool,
        lengths: list[int],
        integrator: Integrator,
        step: float,
    ) -> None:
        matrix, feedthrough, states = start
        like, (outputs, inputs), width = tracks.like, feedthrough.shape, len(matrix)
        with OwnDefaults(like.dtype, torch.Generator()):  # Its weights are set below, and draw on no seed.
            output_map = OutputMap(width, inputs, outputs, units=0) if has_feedthrough else None
            self.member = member = Member(
                MLPField(width, [], inputs=inputs), width, inputs, output_map=output_map
            ).to(like)
        if output_map:
            assign([output_map.feedthrough], like.new_tensor(feedthrough).flatten())
        self.variance, self.first_variance = 1.0, 0.1
        growth = GROWTH / (float((tracks.times[tracks.lasts] - tracks.times[tracks.firsts]).max()) or 1)

        matrix, states = _whitened(stabilised(matrix, 0, 1.5 / step), states, outputs)
        for windows in dict.fromkeys(windows_of(tracks, length) for length in lengths):
            self._put(stabilised(matrix, growth, 2 / step))
            # A faint pull towards the last fit holds what the data leave free.
            anchor = flatten(trainable(member))
            rates = torch.full_like(anchor, self.variance / tracks.cells)
            objective = Shooting(
                field=member.field,
                windows=windows,
                starts=like.new_tensor(states[windows.firsts]),
                integrator=integrator,
                continuity=continuity(windows.length),
                decay=Decay(rates, anchor, torch.zeros_like(anchor, dtype=torch.bool)),
                output_map=output_map,
            )
            if not minimise(objective, steps=20, tolerance=3e-3) < 10:
                break
            fitted = windows.states(member.field, objective.starts, integrator)
            self.variance = member.misfit(fitted, tracks)
            self.first_variance = min(self.variance, self.first_variance)
            slopes, offset = self.coefficients
            matrix, states = _whitened(
                as_array(torch.cat([slopes[0], offset.T], 1)), as_array(fitted), outputs
            )
        self._put(stabilised(matrix, growth, 2.5 / step))
        self.states = like.new_tensor(states)

    @property
    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(A, B) and c."""
        matrix, bias = trainable(self.member.field)
        return matrix.detach(), bias.detach()

    @property
    def fastest_decay(self) -> float:
        matrix = as_array(self.coefficients[0][0])
        return float(-np.linalg.eigvals(matrix[:, : len(matrix)]).real.min())

    def _put(self, matrix: np.ndarray) -> None:
        assign(
            trainable(self.member.field),
            self.member.centre.new_tensor(np.append(matrix[:, :-1], matrix[:, -1])),
        )
