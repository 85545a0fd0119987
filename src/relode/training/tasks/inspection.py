"""Figures of what goes on inside a trained ResNet."""

import numpy as np

from relode.figures import learning
from relode.models.predictors import Predictor
from relode.ode.fields.base import ControlledField
from relode.optim.fit import Fit
from relode.training.task import Figures


def inside(model: Predictor, fit: Fit) -> Figures:
    """The first block's controls. `fit` holds a few samples."""
    flow, figures = next(model.network.flows(), None), {}
    if flow is not None and isinstance(field := flow.field, ControlledField) and field.control.nodes > 1:
        times = np.linspace(0, field.control.horizon, 513)
        basis = field.control.basis(times)
        curves = {
            name: basis @ weight.detach().flatten(1).cpu().numpy()
            for name, weight in field.named_parameters()
        }
        figures["controls"] = learning.controls(times, curves)
    return figures
