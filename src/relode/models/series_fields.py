"""The scaled units in which a series is fitted, and a user's equations translated into them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError, RelodeError
from relode.models.fields import build_field
from relode.optim.shooting import Track


@dataclass
class Units:
    """A scaled value is (value − centre) / scale. The outputs' lists may go on with a user's hidden states."""

    origin: float
    time: float
    output_centres: list[float]
    output_scales: list[float]
    input_centres: list[float]
    input_scales: list[float]

    def track(self, times: np.ndarray, outputs: np.ndarray, inputs: np.ndarray, hold: str) -> Track:
        count = outputs.shape[1]
        return Track.through(
            (times - self.origin) / self.time,
            (outputs - self.output_centres[:count]) / self.output_scales[:count],
            (inputs - self.input_centres) / self.input_scales,
            hold,
        )

    def outputs(self, scaled: np.ndarray) -> np.ndarray:
        count = scaled.shape[-1]
        return scaled * self.output_scales[:count] + self.output_centres[:count]


class Physical(nn.Module):
    """A user's `equations`, which see the data's units, as a field in scaled ones; plus a `neural` term."""

    def __init__(self, equations: nn.Module, neural: nn.Module | None, units: Units) -> None:
        super().__init__()
        self.equations, self.neural, self.units = equations, neural, units
        self._constants: dict[Any, list[Tensor]] = {}

    def forward(self, t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        centre, scale, input_centre, input_scale, rate = self._like(x)
        driven = () if u is None else (torch.addcmul(input_centre, u, input_scale),)
        arguments = (t * self.units.time + self.units.origin, torch.addcmul(centre, x, scale), *driven)
        slope = self.equations(*arguments)
        if not isinstance(slope, Tensor) or slope.shape != x.shape:
            found = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else type(slope).__name__
            raise InputError(
                f"The field must return a tensor of the state's shape {tuple(x.shape)}, not {found}. The state "
                "holds data.outputs, then model.latent hidden states; t has the shape (batch, 1)."
            )
        return slope * rate if self.neural is None else torch.addcmul(self.neural(t, x, u), slope, rate)

    def check(self, x: Tensor, u: Tensor | None) -> None:
        """Turn the errors of a field that does not suit the columns into a message."""
        try:
            self(x[:, :1] * 0, x, u)
        except RelodeError:
            raise
        except Exception as error:
            call = "forward(t, y)" if u is None else f"forward(t, y, u), with u of shape {tuple(u.shape)} and"
            raise InputError(
                f"The field fails in {call} with y of shape {tuple(x.shape)}: {error!r}. y holds data.outputs, "
                "then model.latent hidden states, and u holds data.inputs."
            ) from None

    def _like(self, x: Tensor) -> list[Tensor]:
        key, units = (x.dtype, x.device, *self.units.output_scales), self.units
        if key not in self._constants:
            rates = [units.time / scale for scale in units.output_scales]
            lists = (
                units.output_centres,
                units.output_scales,
                units.input_centres,
                units.input_scales,
                rates,
            )
            self._constants[key] = [torch.tensor(values, dtype=x.dtype, device=x.device) for values in lists]
        return self._constants[key]


def series_field(field: dict[str, Any] | None, equations: dict[str, Any] | None, units: Units) -> nn.Module:
    """A built-in `field`, a user's `equations`, or their sum."""
    built = None if field is None else build_field(field)
    if equations is not None:
        return Physical(build_field(equations), built, units)
    assert built is not None
    return built
