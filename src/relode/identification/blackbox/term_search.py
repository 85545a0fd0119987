"""The number of hidden states and the timing with which a few terms fit best, and their validation."""

from collections.abc import Generator

from relode.identification.blackbox.candidates import FAR_CLOSER, Candidates, Choice
from relode.identification.blackbox.member_fit import MemberFit, WindowLevel
from relode.identification.blackbox.scales import MEMORY
from relode.identification.blackbox.spec import Size
from relode.identification.blackbox.term_fit import TermFit
from relode.identification.blackbox.timing import Timings
from relode.optim.stages.stage import Outcome, Stage

# Of the budget: the work after which terms get no further state, and that for each other timing.
WORK, TIMING_WORK = 5.0, 1.0
STATE_GAIN = 0.6  # of the squared error: what terms with one more hidden state must get under
TIMING_GAIN = 0.1  # in its logarithm: what another timing must gain, unless it needs fewer terms


class TermSearch:
    """`source` has the terms' timing. `sure_source` has it only if it made them far better, and so suits any form."""

    def __init__(self, linear: Choice, timings: Timings) -> None:
        self.linear, self.timings, self.budget = linear, timings, linear.source.budget
        self.source = self.sure_source = linear.source

    def stages(self) -> Generator[Stage, Outcome, Choice | None]:
        """Terms are selected on all rows, and the folds then fit those. None if every library is too large."""
        if not (found := (yield from self._with_best_states())):
            return None
        size, fit = found
        if not fit.field.is_linear:
            fit = yield from self._with_best_timing(fit)
        source = self.source
        fits: list[MemberFit] = [
            fit.moved("validating the terms", fold.train, fold.places) for fold in source.folds
        ]
        first = Choice(source=source, size=size, levels=[], fits=fits, errors=source.constant(), whole=fit)
        return (yield from source.lengthen(first, source.lengths[len(_short_levels(source)) - 1 :]))

    def _with_best_states(self) -> Generator[Stage, Outcome, tuple[Size, TermFit] | None]:
        source, linear, best, end = self.source, self.linear, None, self.budget.spent + WORK
        for latent in [linear.size.latent] if linear.is_settled else source.spec.latents():
            size = source.spec.library(linear.size._replace(latent=latent))
            if size is None or self.budget.spent >= end:
                break
            self.budget.check()
            fit = source.begin(f"choosing terms with {latent} hidden states", size, source.tracks)
            assert isinstance(fit, TermFit)
            fit = yield from _selected(fit, source, _short_levels(source), end)
            if best is None or fit.variance < STATE_GAIN * best[1].variance:
                best = size, fit
            elif latent >= min(linear.size.latent, best[0].latent + 2):
                break
            if best[1].residuals().are_noise(source.scale.rows):
                break
        return best

    def _with_best_timing(self, first: TermFit) -> Generator[Stage, Outcome, TermFit]:
        best, prices = first, first.prices()
        for source in self.timings.others(self.source, first.variance):
            if other := source.taken_over(best):
                other = yield from _selected(
                    other, source, _short_levels(source)[-1:], self.budget.spent + TIMING_WORK
                )
                margin = 0 if other.chosen.sum() < best.chosen.sum() else TIMING_GAIN
                if other.criterion(prices) < best.criterion(prices) - margin:
                    best, self.source = other, source
        if best.variance < FAR_CLOSER * first.variance:
            self.sure_source = self.source
        return best


def _selected(
    fit: TermFit, source: Candidates, levels: list[WindowLevel], end: float
) -> Generator[Stage, Outcome, TermFit]:
    fit = yield from fit.select(levels, source.options, end)
    fit.member.learn_prior(fit.states, source.tracks, fit.variance, source.sample.whole)
    return fit


def _short_levels(source: Candidates) -> list[WindowLevel]:
    """Those on which terms are selected."""
    lengths = [x for x in source.lengths if x <= 2 * MEMORY * source.scale.rows] or source.lengths[:1]
    return [WindowLevel(length) for length in lengths]
