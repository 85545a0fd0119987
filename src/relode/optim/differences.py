"""A gradient against central differences of its loss, tensor by tensor.

The Taylor test sees one direction, in which a small tensor drowns and, near a minimum, curvature hides any
error. A central difference cancels the curvature, and comes with an error bar, so that neither round-off nor a
kink is taken for a wrong gradient.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relode.optim.taylor import EPSILON, Loss, scales

TOLERANCE = 1e-5  # of a tensor's gradient
COARSEST = 1e-3  # an error bar past this share of a tensor's gradient confirms nothing
SLIGHTEST = 1e-5  # a tensor's gradient counts as at least this share of the whole
SIGNIFICANT = 10  # error bars
MOST_BLOCKS = 24
FIRST_STEP, LADDER = 2.0**-20, 4.0 ** -np.arange(5, 18)


class Finding(NamedTuple):
    """About the gradient of one tensor, or of a few neighbours."""

    name: str
    error: float  # estimates ‖gradient − truth‖; 0 unless that is significant
    truth: float  # estimates ‖truth‖
    is_clear: bool  # whether the differences were sharp enough to tell


def compare(
    loss: Loss, point: Tensor, gradient: Tensor, sizes: dict[str, int], generator: torch.Generator
) -> list[Finding]:
    """Probe each tensor along its gradient and along a random direction across it.

    The first slope is off by the error's part along the gradient. The second should be zero, and its expected
    square is that of the rest of the error.
    """
    centre, scale, findings = loss(point), scales(point, list(sizes.values())), []
    scaled = gradient * scale
    noise = _resolution(loss, point, scale * torch.randn(len(scale), generator=generator).double(), centre)
    for name, block in _blocks(sizes):
        length, across = (
            scaled[block].norm().item(),
            torch.randn(len(scale[block]), generator=generator).double(),
        )
        probes = [(across, 0.0)]
        if length:
            along = scaled[block] / length
            probes = [(along, length), (across - (across @ along) * along, 0.0)][: len(along)]
        size, results = max(length, SLIGHTEST * scaled.norm().item()), []
        for part, claim in probes:
            direction = torch.zeros_like(point)
            direction[block] = part * scale[block]
            slope, bar = _slope(loss, point, direction, centre, noise, claim, TOLERANCE * size)
            is_off = abs(slope - claim) > max(TOLERANCE * size, SIGNIFICANT * bar)
            results.append(
                (is_off * (slope - claim), slope if is_off else claim, is_off or bar <= COARSEST * size)
            )
        errors, slopes, clear = zip(*results, strict=True)
        unit = length / gradient[block].norm().item() if length else scale[block].mean().item()
        findings.append(Finding(name, math.hypot(*errors) / unit, math.hypot(*slopes) / unit, all(clear)))
    return findings


def _resolution(loss: Loss, point: Tensor, direction: Tensor, centre: float) -> float:
    """The least change that the loss can show. A cross-entropy near zero has far fewer digits than its type."""
    changes = (abs(loss(point + step * direction) - centre) for step in (4.0 ** np.arange(-26, 1)).tolist())
    return max(EPSILON * abs(centre), next(filter(None, changes), 0.0))


def _blocks(sizes: dict[str, int]) -> Iterator[tuple[str, slice]]:
    names, start = [name for name in sizes if sizes[name]], 0
    for group in np.array_split(names, min(len(names), MOST_BLOCKS)):
        end = start + sum(sizes[name] for name in group)
        yield str(group[0]) if len(group) == 1 else f"{group[0]} to {group[-1]}", slice(start, end)
        start = end


def _slope(
    loss: Loss, point: Tensor, direction: Tensor, centre: float, noise: float, claim: float, allowance: float
) -> tuple[float, float]:
    """The loss's slope and its error bar. Chance does not meet the `claim`, so the search ends when a step does."""
    slopes: list[float] = []
    gaps: list[float] = []  # between the two one-sided slopes: in proportion to the step, except at a kink
    best = (claim, math.inf)
    for step in (FIRST_STEP, *LADDER.tolist()):
        ahead, behind = loss(point + step * direction), loss(point - step * direction)
        slope, rounding = (ahead - behind) / (2 * step), noise / step
        if max(abs(slope - claim), rounding) <= allowance:
            return slope, allowance
        slopes.append(slope)
        gaps.append((ahead + behind - 2 * centre) / step)
        if len(slopes) > 3:
            bar = float(np.ptp(slopes[-3:])) + abs(gaps[-1] - gaps[-2] / 4) + rounding
            best = (slopes[-2], bar) if bar < best[1] else best
            has_met_round_off = bar > 30 * best[1]
            if has_met_round_off or abs(best[0] - claim) > 10 * SIGNIFICANT * best[1]:
                break
    return best
