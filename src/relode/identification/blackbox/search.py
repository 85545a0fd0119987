"""The order in which the forms are tried. The budget may end it at any point, with the best choice so far."""

from relode.identification.blackbox.budget import BudgetSpentError
from relode.identification.blackbox.candidates import LINEAR_MARGIN, Choice
from relode.identification.blackbox.network_search import NetworkSearch
from relode.identification.blackbox.term_search import TermSearch
from relode.identification.blackbox.terms import TermField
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
                if (found := (yield from terms.stages())) and _are_preferred(found, self._simple):
                    self._simple = found
                rival, source = self._simple, terms.sure_source
                if rival.is_settled or (rival.whole and rival.leaves_noise):
                    return
            self._networks = NetworkSearch(linear, rival, source, self.timings)
            yield from self._networks.stages()
        except BudgetSpentError:
            self.was_cut_short = True


def _are_preferred(terms: Choice, linear: Choice) -> bool:
    """Linear terms are the linear ODE, less the coefficients that the data cannot tell from zero.

    Others must also fit more closely. In a single step, a product with the input can stand in for a linear term.
    """
    field = terms.fits[0].member.field
    assert isinstance(field, TermField)
    if not field.matrix().any(1).all():  # A state that never moves has no rest of its own.
        return False
    if field.is_linear:
        return terms.is_better(linear, -LINEAR_MARGIN)
    return terms.is_closer(linear) and terms.is_better(linear, LINEAR_MARGIN)
