"""One field on its way from a first guess to a fit, a rung at a time."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from relode.errors import SolveError
from relode.models.numerics import Numerics
from relode.models.series_fields import Physical
from relode.models.series_state import Member, continuity
from relode.ode.fields import MLPField
from relode.optim.objective import assign, flatten, trainable
from relode.optim.shooting import Decay, Shooting, Tracks
from relode.training.stage import Stage, Stages
from relode.training.tasks.series.linear import Linear, misfit

TUNE = dict(
    inner=0.5, bias=0.5, s_inner=0.5, s_outer=1.0, s_linear=1.0, s_bias=1.0, tol=0.01, strength=0.1, steps=40
)


class Rung(NamedTuple):
    """Windows of `length` rows, and the `strength` of the pull of the weights towards their start."""

    length: int
    strength: float


class Regime(NamedTuple):
    """How rungs are trained. `decay` is a fixed rate in place of the strength, and `rows` is `Pace.rows`."""

    optimizer: str
    numerics: Numerics
    rows: float
    decay: float | None


@torch.no_grad()
def start_network(field: MLPField, linear: Linear | None) -> None:
    """The network adds nothing at first, and its units bend gently, each at a place of its own."""
    *early, last, bias = (weight for name, weight in field.named_parameters() if name != "linear")
    if early:
        early[0].normal_(0, TUNE["inner"] / early[0].shape[-1] ** 0.5)
        early[1].normal_(0, TUNE["bias"])
    last.zero_()
    if linear is not None and (field.chain.linear or not early):
        matrix, offset = linear.coefficients
        (field.get_parameter("linear") if field.chain.linear else last).copy_(matrix)
        bias.copy_(offset)


def _stiffness(name: str, weight: Tensor) -> Tensor:
    """The inverse variance of a weight about its start."""
    if name.startswith("equations."):
        return torch.zeros_like(weight)
    kind = {"weight0": "s_inner", "bias0": "s_bias", "linear": "s_linear"}.get(
        name.rpartition(".")[2], "s_outer"
    )
    return torch.full_like(weight, TUNE[kind] ** -2)


class Learner:
    """`states` is the fitted state at every row of `tracks`, and `variance` the mean squared error there."""

    def __init__(self, name: str, member: Member, tracks: Tracks, states: Tensor, variance: float) -> None:
        self.name, self.member, self.tracks, self.states, self.variance = (
            name,
            member,
            tracks,
            states,
            variance,
        )
        named = [(name, weight) for name, weight in member.field.named_parameters() if weight.requires_grad]
        self.anchor = flatten(weight for _, weight in named)
        self.stiffness = flatten(_stiffness(name, weight) for name, weight in named)
        self.error: str | None = None
        self.loss = variance

    def copy(self) -> "Learner":
        twin = copy.copy(self)
        twin.member = copy.deepcopy(self.member)
        return twin

    def objective(self, rung: Rung, regime: Regime) -> Shooting:
        """The decay is that of a Gaussian prior, given errors of the present size that last a time unit each."""
        rate = rung.strength * min(self.variance, 1) * max(regime.rows, 1) / self.tracks.cells
        rates = (
            self.stiffness * rate
            if regime.decay is None
            else (self.stiffness > 0).to(self.anchor) * regime.decay
        )
        windows, decay = self.tracks.windows(rung.length), Decay(rates, self.anchor, self.stiffness == 0)
        starts = self.states[windows.firsts]
        return Shooting(
            self.member.field, windows, starts, regime.numerics, continuity(windows.length), decay
        )

    def climb(self, rung: Rung, regime: Regime, effort: float = 1.0) -> Stages:
        """One stage. If the windows are too long even to start, the fit stays as it is."""
        objective, before = self.objective(rung, regime), flatten(trainable(self.member.field))
        steps, window = {"gauss_newton": (TUNE["steps"], 4), "lbfgs": (100, 20)}.get(
            regime.optimizer, (400, 100)
        )
        is_exact = not self.stiffness.any()
        outcome = yield Stage(
            f"{self.name}, windows of {objective.windows.length}",
            objective,
            regime.optimizer,
            math.ceil(steps * effort),
            lr=self._rate(objective),
            damping=1e-3,
            goal=1e-13,
            tolerance=1e-7 if is_exact else TUNE["tol"],
            window=window,
            may_fail=True,
        )
        self.error = outcome.error if outcome.steps else self.error
        try:
            states = objective.windows.states(objective.field, objective.starts, regime.numerics)
            variance = misfit(states, self.tracks)
        except SolveError:
            variance = math.inf
        if variance < max(10, self.variance):
            self.states, self.variance = states, variance
            self.loss = outcome.loss if outcome.steps else variance
        else:
            assign(trainable(self.member.field), before)
            self.error = self.error or (
                f"Training diverged in the stage '{self.name}'." if outcome.steps else None
            )

    def _rate(self, objective: Shooting) -> float:
        """Adam's: longer windows are more sensitive, and a physical parameter moves by a share of its size."""
        sizes = self.anchor[self.stiffness == 0].abs()
        share = min(float(sizes[sizes > 0].min()) * 5, 1) if (sizes > 0).any() else 1
        return share * 0.03 / objective.windows.length**0.5


def network_of(field: nn.Module) -> MLPField | None:
    network = field.neural if isinstance(field, Physical) else field
    return network if isinstance(network, MLPField) else None
