"""The order in which the forms are tried. The budget may end it at any point, with the best choice so far."""

from relode.identification.blackbox.budget import BudgetSpentError
from relode.identification.blackbox.candidates import LINEAR_MARGIN, Choice
from relode.identification.blackbox.network_search import NetworkSearch
from relode.identification.blackbox.term_search import TermSearch
from relode.identification.blackbox.timing import Timings
from relode.optim.stages.stage import Stages


class Search:
    """`was_cut_short` says that the budget ended it, and not the data."""

    def __init__(self, linear: Choice, timings: Timings) -> None:
        self.linear, self.timings, self.was_cut_short = linear, timings, False
        self._simple = linear
        self._networks: NetworkSearch | None = None

    @property
    def best(self) -> Choice:
        return (self._networks and self._networks.winner) or self._simple

    def stages(self) -> Stages:
        """The linear ODE, a few terms or a network: each is tried only if those before it leave more than noise."""
        linear, source, rival = self.linear, self.linear.source, None
        try:
            if source.spec.is_open and source.options.optimizer == "gauss_newton":
                if linear.size.latent not in source.spec.latents():
                    self._simple = source.linear_choice(linear.size._replace(latent=source.spec.latents()[0]))
                terms = TermSearch(self._simple, self.timings)
                if found := (yield from terms.stages()):
                    # Linear terms alone are the linear ODE, less the coefficients that the data cannot tell from zero.
                    margin = -LINEAR_MARGIN if found.fits[0].member.field.is_linear else LINEAR_MARGIN
                    self._simple = found if found.is_better(self._simple, margin) else self._simple
                rival, source = self._simple, terms.sure_source
                if rival.is_settled or (rival.whole and rival.leaves_noise):
                    return
            self._networks = NetworkSearch(linear, rival, source, self.timings)
            yield from self._networks.stages()
        except BudgetSpentError:
            self.was_cut_short = True
