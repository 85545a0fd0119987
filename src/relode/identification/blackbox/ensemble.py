"""The members of a series model together, in scaled units: their simulations, band and rests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.errors import SolveError
from relode.identification.blackbox.band import (
    UNRELATED,
    Paths,
    at_horizons,
    faded,
    lasting,
    start_errors,
)
from relode.identification.blackbox.member import Forecasts, Member
from relode.identification.blackbox.units import Units
from relode.identification.doubts import DISAGREEMENT, RANGE_MARGIN, Warn
from relode.identification.linear_algebra import MAD_TO_DEVIATION
from relode.identification.rest import check_autonomous, no_rest, rests
from relode.naming import more_steps
from relode.ode.integrator import Integrator
from relode.optim.least_squares.shooting import Tracks
from relode.optim.least_squares.shooting.windows import as_array

# Deviations, or times the largest scaled reading or input: no learnt model means anything so far out.
RUNAWAY = 1e3
# The error, in deviations, that is added for each training range by which a state or an input is outside it.
AWAY = {"network": 0.5, "terms": 0.15, "linear": 0.05, "module": 0.05}


class MemberRest(NamedTuple):
    state: np.ndarray
    is_stable: bool
    outputs: np.ndarray


@dataclass
class Ensemble:
    """Its answer is the members' median. If it `is_bootstrap`, it is the first member's, and the others only spread."""

    members: list[Member]
    units: Units
    integrator: Integrator
    fixed: Integrator
    lengths: list[int]
    step: float
    form: str
    is_bootstrap: bool
    growth: np.ndarray

    @property
    def warmup_error(self) -> np.ndarray:
        """The usual one over a few time units, as many as a warm-up spans."""
        return self.growth[2]

    @property
    def margin(self) -> float:
        """Of a training range. A few terms hold farther beyond it than a network."""
        return RANGE_MARGIN * (1 if self.form == "network" else 2)

    def centre(self, values: np.ndarray) -> np.ndarray:
        return values[0] if self.is_bootstrap else np.median(values, axis=0)

    def forecast(self, forecasts: Forecasts, warn: Warn) -> Paths:
        """At all rows of the tracks, with the fitted outputs in their warm-up."""
        warm = {}

        def states(member: Member) -> Tensor:
            warm[member], free = member.forecast(forecasts, self.lengths, self.fixed, self.integrator)
            pairs = zip(
                warm[member].split(forecasts.warmups), free.split(forecasts.free.sizes.tolist()), strict=True
            )
            return torch.cat([part for early, late in pairs for part in (early[:-1], late)])

        tracks = Tracks(forecasts.tracks, forecasts.warm.like)
        paths = self.combine(states, tracks, tracks.firsts + forecasts.warm.sizes - 1, warn, self.members)
        member, skipped = next(iter(warm)), np.maximum(forecasts.warm.sizes - self.lengths[-1] - 1, 0)
        late = [track[first:] for track, first in zip(forecasts.tracks, skipped, strict=True)]
        starts = warm[member][forecasts.warm.firsts + skipped]
        found = start_errors(member, late, (forecasts.warm.sizes - skipped).tolist(), starts, self.fixed)
        each = [np.pad(own, ((first, 0), (0, 0))) for own, first in zip(found, skipped, strict=True)]
        return paths._replace(start=np.minimum(np.concatenate(each) * self.growth[0], UNRELATED))

    def simulate(self, tracks: Tracks, starts: Mapping[Member, Tensor], warn: Warn) -> Paths:
        """Freely from the first rows, at which the members have these `starts`."""
        return self.combine(
            lambda x: x.simulate(tracks, starts[x], self.integrator),
            tracks,
            tracks.firsts,
            warn,
            list(starts),
        )

    def combine(
        self,
        states: Callable[[Member], Tensor],
        tracks: Tracks,
        origins: np.ndarray,
        warn: Warn,
        members: Sequence[Member],
    ) -> Paths:
        """The members' `states`, without those that diverge. Each track is free from its row among the `origins`."""
        results, excesses, failure = [], [], ("blow-up", tracks.times[0])
        holes, may_have_holes = np.zeros(len(tracks), bool), self.form in ("terms", "network")
        for member in members:
            try:
                own = states(member)
                results.append(member.along(own, tracks))
                excesses.append(member.excess(own))
                if len(results) == 1 and may_have_holes and member.knows_ranges:
                    holes = member.is_in_a_hole(own)
            except SolveError as error:
                failure = error.reason, error.time
        if not results:
            raise self._divergence(*failure)
        if len(results) < len(members):
            warn(f"{len(members) - len(results)} of {len(members)} members diverged, and are left out.")
        centre, given = self.centre(np.array(results)), np.append(tracks.outputs, tracks.inputs)
        is_away = np.abs(centre).max(1) > RUNAWAY * np.nanmax(np.abs(given), initial=1)
        if is_away.any() and self.form != "module":
            raise self._divergence("blow-up", tracks.times[is_away.argmax()])
        # The median deviation, scaled to a normal distribution's standard one, ignores a member far astray.
        others = np.array(results[self.is_bootstrap and len(results) > 1 :])
        spread = MAD_TO_DEVIATION * np.median(np.abs(others - centre), axis=0)
        horizons = np.maximum(tracks.times - tracks.times[origins].repeat(tracks.sizes), 0)
        holes = np.concatenate([*map(lasting, *(np.split(x, tracks.firsts[1:]) for x in (holes, horizons)))])
        return Paths(
            outputs=centre,
            spread=spread,
            start=0 * spread,
            excess=self.centre(np.array(excesses)),
            holes=holes,
            horizons=horizons,
        )

    def errors(self, paths: Paths, tracks: Tracks, more_noise: np.ndarray | float = 0.0) -> np.ndarray:
        """The standard deviation of a reading's difference from the `paths` of these tracks.

        `more_noise` is the variance that a warm-up shows beyond the training's.
        """
        variances = at_horizons(self.growth, paths.horizons) ** 2 + paths.spread**2
        if not self.members[0].knows_ranges:
            return np.sqrt(variances)
        first = self.members[0]
        typical = first.centre[: first.width].expand(len(tracks), -1)
        parts = (
            np.split(x, tracks.firsts[1:])
            for x in (np.maximum(paths.excess, first.excess(typical, tracks)), paths.horizons)
        )
        away = AWAY[self.form] * np.concatenate([*map(faded, *parts)])[:, None]
        return np.sqrt(variances + paths.start**2 + away**2 + more_noise)

    def rests(self, inputs: np.ndarray, warn: Warn) -> dict[Member, MemberRest]:
        """Each member's rest. Where there are several, all take the one that the first member takes."""
        found = dict[Member, MemberRest]()
        check_autonomous((first := self.members[0]).field, first.points, first.width)
        for member in self.members:
            if own := self._rests_of(member, inputs):
                chosen = next(iter(found.values()), own[0]).outputs
                found[member] = min(own, key=lambda rest: float(np.abs(rest.outputs - chosen).max()))
            elif self.is_bootstrap and not found:
                break
        if 2 * len(found) <= len(self.members):
            raise no_rest(
                inputs * np.take(self.units.input_scales, self.units.acting)
                + np.take(self.units.input_centres, self.units.acting)
            )
        outputs = np.array([rest.outputs for rest in found.values()])
        if MAD_TO_DEVIATION * np.median(np.abs(outputs - self.centre(outputs)), 0).max() > DISAGREEMENT:
            warn("The members disagree about the rest, so the data do not decide where it is.")
        self.check_near(member := self.central(found), found[member].state, inputs, warn)
        return found

    def central(self, found: Mapping[Member, MemberRest]) -> Member:
        """The member whose rest is nearest to that of all."""
        outputs = np.array([rest.outputs for rest in found.values()])
        return list(found)[np.abs(outputs - self.centre(outputs)).sum(1).argmin()]

    def check_near(self, member: Member, state: np.ndarray, inputs: np.ndarray, warn: Warn) -> None:
        if (
            self.form != "module"
            and member.excess(member.centre.new_tensor(np.append(state, inputs))[None]) > self.margin
        ):
            warn("This state or these inputs lie outside what training saw, so the model is untested there.")

    @torch.no_grad()
    def _rests_of(self, member: Member, inputs: np.ndarray) -> list[MemberRest]:
        new = member.centre.new_tensor
        return [
            MemberRest(
                *rest, outputs=as_array(member.outputs(new(rest.state), new(inputs), self.units.measured))
            )
            for rest in rests(member.field, member.points, inputs, self.form != "module")
        ]

    def _divergence(self, reason: str, time: float) -> SolveError:
        time = time * self.units.time + self.units.origin
        return SolveError(
            f"The simulation diverges ({reason}) at time {time:.6g}. Simulate a shorter span, keep the inputs within "
            f"the training data's range, or train with {more_steps()}.",
            reason,
            time,
        )
