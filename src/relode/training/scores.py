"""How good predictions are, in the data's own units."""

import torch
from torch import Tensor


def confusion(predicted: Tensor, true: Tensor, classes: int) -> Tensor:
    """Counts, with the true class in the rows."""
    return torch.bincount((true * classes + predicted).flatten(), minlength=classes**2).view(classes, classes)


def overlap(counts: Tensor) -> float:
    """Intersection over union, as the mean over the classes that occur, without the first: the background."""
    hits = counts.diag().double()
    unions = counts.sum(0) + counts.sum(1) - hits
    ratios = (hits / unions)[1:][unions[1:] > 0]
    return ratios.mean().item() if len(ratios) else 1.0


def scores(part: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """For logits and classes, logits and masks, or values and values."""
    if targets.is_floating_point():
        errors = (outputs - targets).double()
        mse = errors.square().mean().item()
        return {f"{part}/mse": mse, f"{part}/rmse": mse**0.5, f"{part}/max_error": errors.abs().max().item()}
    counts = confusion(outputs.argmax(1), targets, outputs.shape[1])
    found = {f"{part}/accuracy": counts.trace().item() / targets.numel()}
    return found | ({f"{part}/iou": overlap(counts)} if targets.ndim > 1 else {})
