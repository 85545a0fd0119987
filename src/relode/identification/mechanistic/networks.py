"""The first weights, the scales and the penalty of the networks within equations."""

import ast

import numpy as np
import torch

from relode.equations.lowering import first_weights
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.problem import Prior, Problem
from relode.identification.mechanistic.simulator import KernelSimulator
from relode.identification.mechanistic.windows import Windows

WEIGHT_SPREAD = 2.0  # the penalty is that of weights with this standard deviation
# The noise's variance as a share of the outputs': until a fit shows it, and at least.
FIRST_NOISE, LEAST_NOISE = 1e-3, 1e-7


def prior_of(problem: Problem, variance: float | None, decay: float | None) -> Prior:
    """It follows the `variance` of the residuals, if that is known yet, unless the user's `decay` sets it."""
    parameters, likelihood = problem.parameters, problem.likelihood
    if decay is not None:
        precision = decay * problem.cells.size
    elif isinstance(likelihood, LeastSquares):
        size = float(likelihood.total_squares(problem.cells).mean()) or 1.0
        precision = (
            FIRST_NOISE * size if variance is None else max(LEAST_NOISE * size, variance)
        ) / WEIGHT_SPREAD**2
    else:
        precision = 1 / WEIGHT_SPREAD**2
    return Prior(
        precisions=precision * ~parameters.is_named[: parameters.shared], centres=np.zeros(parameters.shared)
    )


def prepare(problem: Problem[KernelSimulator], points: np.ndarray, seed: int) -> np.ndarray:
    """Sets the weights in `points`, and returns the scales.

    The equations are simulated in short windows without the networks. That shows the range of each argument, and
    how large an output would explain what is left.
    """
    compiled, generator = problem.simulator.compiled, torch.Generator().manual_seed(seed)
    for weights, count in zip(compiled.nets, compiled.arguments, strict=True):
        points[:, weights] = first_weights(count, generator).numpy()
    windows = Windows(problem)
    (short, early), (whole, late) = (
        windows.level(windows.lengths[i], problem.every, points[None]) for i in (0, -1)
    )
    normal = short.normal(problem.every, early)
    data = np.concatenate([np.c_[record.outputs, record.inputs] for record in problem.records])
    columns = dict(zip([*problem.outputs, *compiled.inputs], data.T, strict=True))
    simulated, scales = iter(whole.observe_windows(late[0])[:, compiled.first_term :].T), []
    for (call, _), weights in zip(compiled.system.nets, compiled.nets, strict=True):
        arguments = [
            np.ma.masked_invalid(columns.get(node.id, values) if isinstance(node, ast.Name) else values)
            for node, values in zip(call.args, simulated, strict=False)
        ]
        next(simulated)  # the output
        centres = [float(np.ma.filled(x.mean(), 0)) for x in arguments]
        spreads = [float(np.ma.filled(x.std(), 0)) for x in arguments]
        spreads = [
            x if x > 1e-6 * abs(mean) else abs(mean) or 1.0 for x, mean in zip(spreads, centres, strict=True)
        ]
        effect = normal.matrices[..., weights.stop - 1, weights.stop - 1].sum()
        left = max(
            normal.losses[np.isfinite(normal.losses)].sum(), FIRST_NOISE * windows.spread**2 * len(data)
        )
        scales += [*centres, *spreads, float(np.sqrt(left / effect)) if 0 < effect < np.inf else 1.0]
    return np.array(scales)
