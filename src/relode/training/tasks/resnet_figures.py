"""Figures of what goes on inside a trained ResNet's first block."""

import numpy as np
from torch import Tensor

from relode.figures import learning
from relode.figures.diagnostics import stability_figure
from relode.figures.style import Figures
from relode.models.resnet import OdeBlock, ResNet
from relode.ode.derivatives.stability import stability
from relode.ode.fields.base import ControlledField
from relode.ode.solvers import FixedStep


def inside(network: ResNet, inputs: Tensor) -> Figures:
    """The controls, and for fixed steps the stability along the paths of a few scaled `inputs`."""
    lift, flow, *_ = network.layers
    figures: Figures = {}
    if not isinstance(flow, OdeBlock):
        return figures
    if isinstance(field := flow.field, ControlledField) and field.control.nodes > 1:
        times = np.linspace(0, field.control.horizon, 513)
        basis = field.control.basis(times)
        curves = {
            name: basis @ weight.detach().flatten(1).cpu().numpy()
            for name, weight in field.named_parameters()
        }
        figures["controls"] = learning.controls(times, curves)
    if isinstance(solver := flow.integrator.solver, FixedStep):
        start = lift(inputs)
        figures["stability"] = stability_figure(*stability(flow.scheme(start), start), solver.method)
    return figures
