"""A field's Jacobians, a linear ODE made stable, and means over the cells that are measured."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

MAD_TO_DEVIATION = 1.4826  # for a normal distribution


def jacobians(field: Callable[..., Tensor], points: Tensor, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The values (points, k) of field(0, x, u) at the `points` (x, u), and their derivatives by those."""
    with torch.inference_mode(False), torch.enable_grad():
        points = points.detach().clone().requires_grad_()
        driven = (points[:, width:],) if points.shape[1] > width else ()
        values = field(points[:, :1].detach() * 0, points[:, :width], *driven) + 0 * points[:, :1]
        rows = [torch.autograd.grad(column.sum(), points, retain_graph=True)[0] for column in values.T]
    return values.detach().double().cpu().numpy(), torch.stack(rows, 1).double().cpu().numpy()


def stabilised(matrix: np.ndarray, growth: float, fastest: float) -> np.ndarray:
    """Modes that grow faster than `growth` are made to decay, and none is faster than `fastest`."""
    width = len(matrix)
    rates, modes = np.linalg.eig(matrix[:, :width])
    stable = np.where(rates.real > growth, -rates.conj(), rates) / np.maximum(np.abs(rates) / fastest, 1)
    if (stable == rates).all():
        return matrix
    return np.column_stack([(modes * stable @ np.linalg.pinv(modes)).real, matrix[:, width:]])


@np.errstate(invalid="ignore")
def column_means(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, 0) / (~np.isnan(values)).sum(0)


def rms(errors: np.ndarray) -> float:
    """Over the cells that are measured, safe from overflow."""
    size = float(np.nanmax(np.abs(errors))) or 1.0
    return size * math.sqrt(np.nanmean((errors / size) ** 2))
