"""The fitter that a request needs."""

from relode.identification.blackbox.fitter import SeriesFitter
from relode.identification.mechanistic.fitter import EquationFitter
from relode.identification.request import Fitter, Request


def fitter_for(request: Request) -> Fitter:
    return SeriesFitter(request) if request.text is None else EquationFitter(request.text, request)
