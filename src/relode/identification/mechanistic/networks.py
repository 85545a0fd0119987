"""The first weights and the scales of the networks within equations."""

import ast

import numpy as np
import torch

from relode.equations.lowering import first_weights
from relode.identification.facts import Facts
from relode.identification.mechanistic.simulator import Simulator
from relode.identification.mechanistic.windows import Windows

WEIGHT_SPREAD = 2.0  # the penalty is that of weights with this standard deviation
# The noise's variance as a share of the outputs': until a fit shows it, and at least.
FIRST_NOISE, LEAST_NOISE = 1e-3, 1e-7


def prepare(simulator: Simulator, facts: Facts, points: np.ndarray, seed: int) -> np.ndarray:
    """Sets the weights in `points`, and returns the scales.

    The equations are simulated in short windows without the networks. That shows the range of each argument, and
    how large an output would explain what is left.
    """
    compiled, generator = simulator.compiled, torch.Generator().manual_seed(seed)
    for weights, count in zip(compiled.nets, compiled.arguments, strict=True):
        points[:, weights] = first_weights(count, generator).numpy()
    windows, records = Windows(simulator, facts.outputs), np.arange(len(points))
    short, whole = (
        level.run(records, at[0], keeps=True)
        for level, at in (windows.level(windows.lengths[i], records[None], points[None]) for i in (0, -1))
    )
    data = np.concatenate([np.c_[own.outputs, own.inputs] for own in simulator.experiments])
    columns = dict(zip([*facts.outputs, *facts.inputs], data.T, strict=True))
    simulated, scales = iter(whole.kept[:, len(compiled.quantities) :, 0].T), []
    for (call, _), weights in zip(compiled.system.nets, compiled.nets, strict=True):
        arguments = [
            np.ma.masked_invalid(columns.get(node.id, values) if isinstance(node, ast.Name) else values)
            for node, values in zip(call.args, simulated, strict=False)
        ]
        next(simulated)  # the output
        centres = [float(np.ma.filled(own.mean(), 0)) for own in arguments]
        spreads = [float(np.ma.filled(own.std(), 0)) for own in arguments]
        spreads = [
            own if own > 1e-6 * abs(mean) else abs(mean) or 1.0
            for own, mean in zip(spreads, centres, strict=True)
        ]
        effect = short.matrices[:, weights.stop - 1, weights.stop - 1].sum()
        left = max(short.losses.sum(), FIRST_NOISE * windows.spread**2 * len(data))
        scales += [*centres, *spreads, float(np.sqrt(left / effect)) if 0 < effect < np.inf else 1.0]
    return np.array(scales)
