"""Why equations have no loss at any start, and in which line that begins."""

from dataclasses import replace

import numpy as np

from relode.equations.compiled import compiled
from relode.errors import SolveError
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.problem import Problem
from relode.identification.mechanistic.simulator import KernelSimulator

REMEDY = "Check the equations and the units, and give guesses and bounds at which they can be solved."


def failure(model: EquationModel, problem: Problem[KernelSimulator], points: np.ndarray) -> SolveError:
    try:
        linearised = problem.linearised(points)
    except SolveError as error:
        remedy = REMEDY
        if error.reason == "step budget" and model.solver["kind"] not in ("auto", "radau5"):
            remedy = "The system may be stiff: leave the solver out, or use solver=radau5."
        message = (
            f"The equations cannot be solved from any start. {error}{_blame(model, problem, points)} {remedy}"
        )
        return SolveError(message, error.reason, error.time)
    bad = np.flatnonzero(~np.isfinite(linearised.terms.losses + linearised.simulated.sum((1, 2))))
    if not len(bad):
        return SolveError("The residuals overflow at every start. Check the units and the guesses.")
    cells, cell = problem.cells, int(bad[0])
    name, (curve, *argument) = model.outputs[cells.outputs[cell]], linearised.simulated[cell, :, 0]
    where = problem.records[cells.records[cell]].where(problem.row_in_record(cells, cell))
    if not np.isfinite(linearised.simulated[cell]).all():
        cause = (
            f"'{name}' or its derivative is not finite in {where}.{_blame(model, problem, points)} {REMEDY}"
        )
    elif isinstance(problem.likelihood, LeastSquares):
        cause = f"'{name}' is {curve:g} in {where}, which has no logarithm. {REMEDY}"
    else:
        noise = model.system.noises[name]
        given = f" and its noise has the argument {argument[0]:g}" if noise.argument else ""
        cause = (
            f"'{name}' is measured as {cells.values[cell]:g} in {where}, but the curve is {curve:g} there{given}. The "
            f"noise of line {noise.statement.line} rules that out. A deviation must be above 0, and so must the curve "
            "under a lognormal measurement or a count: add a constant part, or leave the row out."
        )
    return SolveError(f"The equations have no likelihood at any start: {cause}")


def _blame(model: EquationModel, problem: Problem[KernelSimulator], points: np.ndarray) -> str:
    system, simulator = model.system, problem.simulator
    names = [*system.states, *system.order]
    every = compiled(
        system, tuple(dict.fromkeys([*model.outputs, *names])), tuple(model.facts.inputs), model.facts.time
    )
    run = replace(problem, simulator=simulator.observing(every)).run_whole(points)
    values = run.results[:, 0].reshape(-1, every.code.observed)[:, [every.observed[name] for name in names]]
    for _, index in np.argwhere(np.isfinite(values).any(1, keepdims=True) & ~np.isfinite(values))[:1]:
        return f" It begins with {names[index]}, in line {system.lines[names[index]].line}."
    return ""
