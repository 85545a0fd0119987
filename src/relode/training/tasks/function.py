"""What hand-set and trained ReLU nets share: the function to approximate, its scores and its figures."""

import numpy as np
import torch
from torch import nn

from relode.data.options import FunctionOptions
from relode.data.samples import digest
from relode.errors import InputError
from relode.figures import relu
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.refinement import Metrics
from relode.models.relu import ReluNet
from relode.optim.options import TrainingOptions
from relode.relu.checks import checked_interval
from relode.relu.measure import Measurement, errors_at, sample
from relode.relu.options import ReluOptions
from relode.relu.targets import Target, evaluate
from relode.relu.tents import UNIT
from relode.targets import import_name
from relode.training.task import Task

DRAWN_POINTS = 4096


class FunctionTask(Task):
    """`model` stands for `target`, called `name`, on `interval`."""

    model: ReluNet
    drawn_layers = 6  # a deeper net's activations are not drawn

    def __init__(self, training: TrainingOptions, net: ReluOptions, data: FunctionOptions) -> None:
        super().__init__(training)
        self.net, self.data, self.interval = net, data, checked_interval(data.interval or UNIT)
        self.target = _target(data)
        self.name = "polynomial" if data.coefficients else data.function or "square"

    def settings(self) -> Flat:
        is_square = self.name == "square"
        return {"data.interval": list(self.interval), "data.function": "square" if is_square else None}

    def adopt(self, net: nn.Sequential) -> None:
        self.model = ReluNet.of(net, self.interval).to(self.device, self.dtype)

    def identify_target(self) -> None:
        points = sample(self.interval, 256)
        self.data_hash = digest([points, values := evaluate(self.target, points)])
        if (largest := np.abs(values).max()) and not 1e-100 <= largest <= 1e100:
            raise InputError(
                f"The function's values reach {largest:.1e} in size, and squared errors can be held only for "
                "1e-100 to 1e100. Rescale the function, or change data.interval."
            )

    def scores(self, found: Measurement) -> Metrics:
        """The errors of `model`, and its size."""
        pieces = {} if found.pieces is None else {"net/pieces": found.pieces}
        return errors("test", found) | size("net", self.model.net) | pieces

    def drawn(self, nets: dict[str, nn.Sequential], bound: float | None = None) -> Figures:
        """The nets beside the target with their errors, and the activations of a small `model` of width 3."""
        points = sample(self.interval, DRAWN_POINTS)
        misses = {label: errors_at(net, self.target, points, self.interval) for label, net in nets.items()}
        figures: Figures = {
            "curve": relu.curve(points, evaluate(self.target, points), self.name, misses, bound)
        }
        if set(self.model.widths) == {3} and len(self.model.widths) <= self.drawn_layers:
            state, layers = self.tensor(points)[:, None], []
            for module in self.model.net:
                state = module(state)
                layers += [state.cpu().numpy()] if isinstance(module, nn.ReLU) else []
            figures["activations"] = relu.activations(points, np.stack(layers))
        return figures


def errors(part: str, found: Measurement) -> Metrics:
    return {f"{part}/max_error": found.max_error, f"{part}/rmse": found.mse**0.5, f"{part}/mse": found.mse}


def size(part: str, net: nn.Sequential) -> Metrics:
    widths = [layer.out_features for layer in net if isinstance(layer, nn.Linear)][:-1]
    return {
        f"{part}/width": max(widths, default=0),
        f"{part}/depth": len(widths),
        f"{part}/nonzero_weights": sum(int(torch.count_nonzero(weight)) for weight in net.parameters()),
    }


def _target(data: FunctionOptions) -> Target:
    """Coefficients, a built-in name, or MODULE:NAME."""
    name = data.function or "square"
    if ":" not in name:
        return data.coefficients or name
    try:
        function = import_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot import data.function={name}: {error}. Write MODULE:NAME, such as scipy.special:erf."
        ) from None
    if not callable(function):
        raise InputError(f"data.function={name} is no function. Name one that maps a number to a number.")
    return function
