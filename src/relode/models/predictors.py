"""Networks with the scaling, names and classes that put them in the data's own units."""

from typing import Any

import torch
from torch import Tensor, nn

from relode.errors import InputError
from relode.models.base import Model
from relode.models.own import build_own
from relode.models.resnet import ResNet
from relode.ode.integrator import Integrator

# State entries that are evaluated at once, and the width that a user's module is taken to have.
CHUNK, USUAL_WIDTH = 2**20, 64
# A value this many deviations from its training mean is probably in other units.
FAR = 20


class Predictor(Model):
    """Gives a logit for each of `classes` or, if that is None, a value for each of `targets`.

    `network` describes a ResNet, or names a user's module. One of those that solves no ODE has no `solver`.
    """

    mean: Tensor
    deviation: Tensor
    target_mean: Tensor
    target_deviation: Tensor

    def __init__(
        self, features: int, targets: list[str], classes: list[str] | None, network: dict, solver: dict | None
    ) -> None:
        super().__init__()
        self.targets, self.classes, self.layout = targets, classes, network
        self.network: nn.Module
        self.is_own = "_target_" in network
        self.integrator = None if solver is None else Integrator.from_spec(solver)
        if self.is_own or self.integrator is None:
            self.network = build_own(network, self.integrator)
        else:
            self.network = ResNet(features, len(classes or targets), integrator=self.integrator, **network)
        for name, size in (("", features), ("target_", len(classes or targets))):
            self.register_buffer(f"{name}mean", torch.zeros(size))
            self.register_buffer(f"{name}deviation", torch.ones(size))

    def spec(self) -> dict[str, Any]:
        return {
            "targets": self.targets,
            "classes": self.classes,
            "network": self.layout,
            "solver": self.integrator and self.integrator.spec,
        }

    def scaled(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def scaled_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Samples and their targets as the network sees them."""
        return self.scaled(inputs), targets if self.classes else (
            targets - self.target_mean
        ) / self.target_deviation

    def learn_scaling(self, inputs: Tensor, targets: Tensor) -> None:
        if self.classes is None:
            self.target_mean, self.target_deviation = targets.mean(0), _deviation(targets)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.network(self.scaled(torch.as_tensor(inputs, dtype=self.mean.dtype)))
        return outputs if self.classes else as_columns(outputs) * self.target_deviation + self.target_mean

    def chunk_size(self, inputs: Tensor) -> int:
        return max(
            CHUNK
            // (max([USUAL_WIDTH] if self.is_own else self.layout["widths"]) * inputs.shape[2:].numel()),
            1,
        )

    @torch.no_grad()
    def in_chunks(self, inputs: Tensor) -> Tensor:
        return torch.cat([self(chunk) for chunk in inputs.split(self.chunk_size(inputs))])


def as_columns(values: Tensor) -> Tensor:
    """One value for each sample as (n, 1). Against (n,), that shape would broadcast to (n, n) without an error."""
    return values[:, None] if values.ndim == 1 else values


def _deviation(values: Tensor) -> Tensor:
    """Of each column, and 1 for a constant one."""
    deviation = values.std(0, correction=0)
    return torch.where(deviation > 16 * torch.finfo(values.dtype).eps * values.abs().amax(0), deviation, 1.0)


class TablePredictor(Predictor):
    """Takes (n, len(inputs)): numbers as they are, a category as its index in `categories[name]`, NaN if missing.

    A missing number becomes the training mean, and a missing or unknown category none of the known ones. A column
    in `gaps` had missing cells in training, and has a feature that marks them. `dates` are seconds since 1970.
    """

    kind = "table"

    def __init__(
        self,
        inputs: list[str],
        categories: list[list[str] | None],
        gaps: list[str],
        dates: list[str],
        **rest: Any,
    ) -> None:
        numeric = [index for index, levels in enumerate(categories) if levels is None]
        coded = [
            (index, code) for index, levels in enumerate(categories) for code in range(len(levels or ()))
        ]
        super().__init__(len(numeric) + len(coded) + len(gaps), **rest)
        self.inputs, self.gaps, self.dates = inputs, gaps, dates
        self.categories = {
            name: levels for name, levels in zip(inputs, categories, strict=True) if levels is not None
        }
        self._numeric, self._marked = numeric, [inputs.index(name) for name in gaps]
        self._coded, self._codes = [index for index, _ in coded], [code for _, code in coded]

    def spec(self) -> dict[str, Any]:
        categories = [self.categories.get(name) for name in self.inputs]
        return super().spec() | {
            "inputs": self.inputs,
            "categories": categories,
            "gaps": self.gaps,
            "dates": self.dates,
        }

    def learn_scaling(self, inputs: Tensor, targets: Tensor) -> None:
        super().learn_scaling(inputs, targets)
        features = self._features(inputs)
        self.mean = features.nanmean(0)
        # A mark keeps its unit size: scaled by its deviation, a rare one would dwarf the numbers.
        count = len(self._numeric)
        self.deviation[:count] = _deviation(torch.where(features.isnan(), self.mean, features)[:, :count])

    def scaled(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2 or inputs.shape[1] != len(self.inputs):
            raise InputError(f"The model takes the shape (n, {len(self.inputs)}), not {tuple(inputs.shape)}.")
        features = (self._features(inputs) - self.mean) / self.deviation
        return torch.where(features.isnan(), torch.zeros_like(features), features)

    def _features(self, inputs: Tensor) -> Tensor:
        if not self._coded and not self._marked:
            return inputs
        parts = [inputs[:, self._numeric]] if self._numeric else []
        if self._coded:
            parts.append((inputs[:, self._coded] == inputs.new_tensor(self._codes)).to(inputs.dtype))
        if self._marked:
            parts.append(inputs[:, self._marked].isnan().to(inputs.dtype))
        return torch.cat(parts, 1)


class ImagePredictor(Predictor):
    """Takes pictures (n, channels, rows, columns) in their files' own values. A segmenter takes any size."""

    kind = "images"

    def __init__(self, channels: int, size: list[int] | None = None, **rest: Any) -> None:
        """`size` is that of the training pictures. A ResNet's layout holds it."""
        super().__init__(channels, **rest)
        self.channels, self.size = channels, size or self.layout["size"]

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"channels": self.channels} | ({"size": self.size} if self.is_own else {})

    def learn_scaling(self, inputs: Tensor, targets: Tensor) -> None:
        pixels = inputs.movedim(1, -1).flatten(0, -2)
        self.mean, self.deviation = pixels.mean(0), _deviation(pixels)

    def scaled(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[2:] if self.layout.get("per_pixel") else self.size
        if inputs.ndim != 4 or tuple(inputs.shape[1:]) != (self.channels, *size):
            raise InputError(
                f"The model takes pictures of {self.channels} channel(s) and {' × '.join(map(str, size))} pixels, "
                f"not the shape {tuple(inputs.shape[1:])}. Convert or resize them."
            )
        return (inputs - self.mean[:, None, None]) / self.deviation[:, None, None]


class ModulePredictor(Predictor):
    """A user's module on a user's batches, which it takes as they are."""

    kind = "module"

    def __init__(self, **rest: Any) -> None:
        super().__init__(0, **rest)

    def learn_scaling(self, inputs: Tensor, targets: Tensor) -> None:
        pass

    def scaled(self, inputs: Tensor) -> Tensor:
        return inputs

    def scaled_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, targets

    def forward(self, inputs: Tensor) -> Tensor:
        return as_columns(self.network(inputs))
