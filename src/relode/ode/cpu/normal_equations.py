"""The chain rule from a loss's derivatives by simulated values to those by the unknowns, summed for each job."""

import math

import numpy as np

from relode.ode.cpu.compiling import kernel


@kernel
def accumulate(
    simulated: np.ndarray,
    scores: np.ndarray,
    informations: np.ndarray,
    edges: np.ndarray,
    is_sound: np.ndarray,
    gradients: np.ndarray,
    matrices: np.ndarray,
) -> None:
    """Σ Dᵀ·score and Σ Dᵀ·information·D, over the cells from `edges[job]` to `edges[job + 1]`.

    `simulated` (cells, channels, 1 + unknowns) holds each value and then its row of D. Jobs that are not `is_sound`
    are passed over, and one whose sums are not finite ceases to be.
    """
    channels, unknowns = simulated.shape[1], simulated.shape[2] - 1
    for job in range(len(is_sound)):
        if not is_sound[job]:
            continue
        for cell in range(edges[job], edges[job + 1]):
            for channel in range(channels):
                for a in range(unknowns):
                    derivative = simulated[cell, channel, 1 + a]
                    if derivative == 0:
                        continue
                    gradients[job, a] += scores[cell, channel] * derivative
                    for other in range(channels):
                        factor = informations[cell, channel, other] * derivative
                        if factor != 0:
                            for b in range(unknowns):
                                matrices[job, a, b] += factor * simulated[cell, other, 1 + b]
        total = 0.0
        for a in range(unknowns):
            total += abs(gradients[job, a]) + matrices[job, a, a]
        is_sound[job] = math.isfinite(1e20 * total)  # with room for the products of a step
