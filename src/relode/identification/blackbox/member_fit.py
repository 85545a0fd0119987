"""Fits one member's field by multiple shooting, on ever longer windows."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from relode.errors import SolveError
from relode.identification.blackbox.budget import Budget, OutOfTimeError, step_cost
from relode.identification.blackbox.linear import Linear
from relode.identification.blackbox.member import Member, continuity
from relode.identification.blackbox.residuals import Residuals
from relode.ode.fields import MLPField
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting import Decay, Shooting, Tracks, windows_of
from relode.optim.objective import assign, flatten, trainable, unflatten
from relode.optim.options import SECOND_ORDER
from relode.optim.stages.stage import Stage, Stages

# The expected size of a network's weights, in scaled units. Inputs mostly act almost linearly.
SIZES = {
    "weight0": 1.5,
    "bias0": 2.0,
    "linear": 1.0,
    "feedthrough": 1.0,
    "coefficients": 3.0,
    "sharpness": 3.0,
}
OTHER_SIZE, INPUT_SHARE = 0.7, 0.25
# The most steps of a stage, and the steps within which its loss must fall by TOLERANCE.
EFFORTS = {"gauss_newton": (40, 4), "lbfgs": (150, 25), "adam": (1500, 300), "sgd": (400, 100)}
TOLERANCE = 0.01
PHYSICAL_TOLERANCE = 1e-6  # a user's parameters are reported, so they are wanted to all their digits
STRENGTH = 0.3  # of the prior at first: below 1, since validation can still strengthen it
# A fit that errs by this many variances of the data has blown up, unless it began there.
WORST_VARIANCE = 10


class WindowLevel(NamedTuple):
    """Windows of `length` rows, and the `strength` of the pull of the weights towards their start.

    The pull grows with the fit's mean squared error, which counts as at least `noise`: a network that passes
    through every point has not shown that the data are exact.
    """

    length: int
    strength: float = STRENGTH
    noise: float = 0.0


class FitOptions(NamedTuple):
    """How levels are trained. `rows` is `TimeScale.rows`, and `decay` a fixed rate in place of the strength."""

    optimizer: str
    integrator: Integrator
    rows: float
    decay: float | None
    effort: float = 1.0
    budget: Budget | None = None  # of a search


@torch.no_grad()
def start_network(field: MLPField, linear: Linear | None) -> None:
    """The network adds nothing at first to the linear ODE."""
    *early, last, bias = (weight for name, weight in field.named_parameters() if name != "linear")
    if early:
        _spread_units(early[0], early[1], field.chain.state)
    last.zero_()
    if linear is not None:
        matrix, offset = linear.coefficients
        (field.get_parameter("linear") if field.chain.linear else last).copy_(matrix)
        bias.copy_(offset)


@torch.no_grad()
def start_output_map(member: Member, linear: Linear) -> None:
    """It shows at first what that of the linear ODE does."""
    if member.output_map and member.output_map.units:
        _spread_units(member.output_map.weight0, member.output_map.bias0, member.width)
    if member.output_map and linear.member.output_map:
        member.output_map.feedthrough.copy_(linear.member.output_map.feedthrough)


def _spread_units(weight: Tensor, bias: Tensor, width: int) -> None:
    """So that each bends at a place of its own."""
    weight.normal_(0, SIZES["weight0"] / weight.shape[-1] ** 0.5)
    weight[..., width:] *= INPUT_SHARE
    bias.normal_(0, SIZES["weight0"])


def _precision(name: str, weight: Tensor, width: int) -> Tensor:
    """The inverse variance of a weight about its start. A user's parameters are free."""
    if name.startswith("field.equations."):
        return torch.zeros_like(weight)
    sizes = torch.full_like(weight, SIZES.get(name.rpartition(".")[2], OTHER_SIZE))
    if name.endswith("weight0"):
        sizes[..., width:] *= INPUT_SHARE
    return sizes**-2


class MemberFit:
    """`states` is the fitted state at every row of `tracks`, and `variance` the mean squared error there."""

    def __init__(self, name: str, member: Member, tracks: Tracks, states: Tensor, variance: float) -> None:
        self.name, self.member, self.tracks, self.states = name, member, tracks, states
        self.variance = self.loss = variance
        named = [(name, weight) for name, weight in member.named_parameters() if weight.requires_grad]
        self.anchor = flatten(weight for _, weight in named)
        self.precision = flatten(_precision(name, weight, member.width) for name, weight in named)
        self.error: str | None = None  # why it diverged
        self.was_cut_short = False  # by a limit on the time

    def residuals(self) -> Residuals:
        return Residuals(self.member.shown(self.states, self.tracks) - self.tracks.outputs, self.tracks)

    def step_cost(self, tracks: Tracks | None = None) -> float:
        return step_cost(tracks or self.tracks, len(self.anchor), self.member.width)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.member = copy.deepcopy(self.member)
        return twin

    def moved(self, name: str, tracks: Tracks, rows: np.ndarray | slice = slice(None)) -> Self:
        """A copy that goes on with other `tracks`, which lie at these `rows` of its own."""
        twin = self.copy()
        twin.name, twin.tracks, twin.states = name, tracks, self.states[rows]
        return twin

    def take_weights(self, other: "MemberFit") -> None:
        """And the states and priors, of a fit that has no more units."""
        own, theirs = trainable(self.member), trainable(other.member)
        targets = [*own, *unflatten(self.anchor, own), *self.member.buffers()]
        sources = [*theirs, *unflatten(other.anchor, theirs), *other.member.buffers()]
        for target, source in zip(targets, sources, strict=True):
            target.detach()[tuple(map(slice, source.shape))] = source.detach()
        self.states, self.variance = other.states, other.variance

    def redrawn(self, name: str, rng: np.random.Generator) -> Self:
        """A copy that goes on with the same rows under other noise."""
        return self.moved(name, self.residuals().redrawn(rng))

    def objective(self, level: WindowLevel, options: FitOptions) -> Shooting:
        """The decay is that of a Gaussian prior, given errors of the present size that last a time unit each."""
        cells, variance = self.tracks.cells, min(max(self.variance, level.noise), 1)
        # Each weight takes up some of the noise, so that the errors understate it.
        variance *= 1 + len(self.anchor) / cells
        rates = self.precision * level.strength * variance * max(options.rows, 1) / cells
        if options.decay is not None:
            rates = self.precision.sign() * options.decay
        windows, decay = windows_of(self.tracks, level.length), Decay(rates, self.anchor, self.precision == 0)
        return Shooting(
            field=self.member.field,
            windows=windows,
            starts=self.states[windows.firsts],
            integrator=options.integrator,
            continuity=continuity(windows.length),
            decay=decay,
            output_map=self.member.output_map,
        )

    def train(self, level: WindowLevel, options: FitOptions) -> Stages:
        """One stage. If the windows are too long even to start, the fit stays as it is."""
        objective, before = self.objective(level, options), flatten(trainable(self.member))
        steps, window = EFFORTS.get(options.optimizer, EFFORTS["adam"])
        outcome = yield Stage(
            f"{self.name}, windows of {objective.windows.length}",
            objective,
            options.optimizer,
            math.ceil(steps * options.effort),
            lr=self._rate(objective.windows.length),
            damping=1e-4,
            goal=1e-13,
            tolerance=TOLERANCE if self.precision.any() else PHYSICAL_TOLERANCE,
            window=window,
            may_fail=True,
            done=options.budget.done if options.budget else None,
        )
        if options.budget:
            options.budget.spent += outcome.steps * self.step_cost()
        try:
            states = objective.windows.states(objective.field, objective.starts, options.integrator)
            variance = self.member.misfit(states, self.tracks)
        except SolveError:
            variance = math.inf
        is_sound = variance < max(WORST_VARIANCE, self.variance)
        if is_sound:
            self.states, self.variance = states, variance
            self.loss = outcome.loss if outcome.steps else variance
        else:
            assign(trainable(self.member), before)
        if outcome.steps and options.optimizer not in SECOND_ORDER and (outcome.error or not is_sound):
            self.error = self.error or outcome.error or "Training diverged. Try a lower optimizer.lr."
        self.was_cut_short |= outcome.is_last
        if options.budget and outcome.is_last:
            raise OutOfTimeError

    def _rate(self, length: int) -> float:
        """Longer windows are more sensitive, and a physical parameter moves by a share of its size."""
        sizes = self.anchor[self.precision == 0].abs()
        share = min(float(sizes[sizes > 0].min()) * 5, 1) if (sizes > 0).any() else 1
        return share * 0.05 / length**0.5
