"""The scaled units in which a series is fitted, and a user's equations translated into them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode.errors import InputError, RelodeError
from relode.identification.blackbox.delays import shifted
from relode.identification.blackbox.reduction import projected
from relode.identification.blackbox.terms import TermField
from relode.models.fields import build_field
from relode.naming import setting
from relode.optim.least_squares.shooting import OutputMap, Track


@dataclass
class Units:
    """A scaled value is (value − centre) / scale, where an output's value is its logarithm if `logarithmic`.

    The outputs' centres and scales may go on with a user's hidden states. `limits` are each output's lowest and
    highest reading, where its sensor saturates. `delays` are the inputs' dead times, in the data's time unit.

    Of many inputs only the `used` ones act. Many or redundant outputs, scaled, are components times the `basis`, which
    miss each output by the deviation `rest`.
    """

    origin: float
    time: float
    output_centres: list[float]
    output_scales: list[float]
    input_centres: list[float]
    input_scales: list[float]
    limits: list[list[float]]
    logarithmic: bool
    delays: list[float] | None = None
    used: list[int] | None = None
    basis: list[list[float]] | None = None
    rest: list[float] | None = None

    @property
    def measured(self) -> int:
        """How many of the state's leading components are measured."""
        return len(self.basis or self.limits)

    @property
    def acting(self) -> list[int]:
        """The inputs that the field takes."""
        return list(range(len(self.input_scales))) if self.used is None else self.used

    @cached_property
    def zeros(self) -> np.ndarray:
        """Where the measured components and the acting inputs are zero in the data's units, or else their means."""
        outputs = -np.divide(self.output_centres, self.output_scales)[: self.measured]
        is_plain = not (self.logarithmic or self.basis)
        return np.append(outputs * is_plain, self.inputs(np.zeros(len(self.input_scales))))

    def track(
        self, times: np.ndarray, outputs: np.ndarray, inputs: np.ndarray, holds: Sequence[str]
    ) -> Track:
        limits = self._scaled(np.array(self.limits).T)[:, : self.measured]
        inputs = self.inputs(shifted(times, inputs, self.delays or (), holds))
        acting = [holds[index] for index in self.acting]
        return Track.through((times - self.origin) / self.time, self.states(outputs), inputs, acting, limits)

    def inputs(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.input_centres) / self.input_scales)[..., self.acting]

    def states(self, outputs: np.ndarray) -> np.ndarray:
        """The measured components of the states that show these outputs."""
        if self.logarithmic and (outputs <= 0).any():
            raise InputError(
                f"{setting('data.residuals', 'log')} needs positive outputs, but one is {np.nanmin(outputs):g}."
            )
        return projected(self._scaled(outputs), np.array(self.basis)) if self.basis else self._scaled(outputs)

    def left_out(self, outputs: np.ndarray) -> np.ndarray:
        """What the components miss of these outputs, in deviations."""
        return self._scaled(outputs) - self.states(outputs) @ np.array(self.basis)

    @np.errstate(over="ignore")
    def outputs(self, scaled: np.ndarray) -> np.ndarray:
        scaled, count = scaled @ np.array(self.basis) if self.basis else scaled, len(self.limits)
        values = scaled * self.output_scales[:count] + self.output_centres[:count]
        return (np.exp(values) if self.logarithmic else values).clip(*np.array(self.limits).T)

    def deviations(self, scaled: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Small independent errors of the `scaled` components, in the data's units at these `outputs`."""
        if self.basis:
            scaled = np.sqrt(scaled**2 @ np.square(self.basis) + np.square(self.rest or 0))
        return scaled * self.output_scales[: len(self.limits)] * (outputs if self.logarithmic else 1)

    def state_scaling(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The state's centres and scales. Components have none, and nor have the hidden states of a learnt field."""
        count = 0 if self.basis else len(self.output_scales)
        padding = (0, width - count)
        return np.pad(self.output_centres[:count], padding), np.pad(
            np.array(self.output_scales[:count]), padding, constant_values=1
        )

    def shown_state(self, scaled: np.ndarray) -> np.ndarray:
        """With the outputs in the data's units."""
        centres, scales = self.state_scaling(scaled.shape[-1])
        state = scaled * scales + centres
        if self.logarithmic and not self.basis:
            state[..., : self.measured] = np.exp(state[..., : self.measured])
        return state

    def equations(
        self, field: TermField, output_map: OutputMap | None, outputs: list[str], inputs: list[str]
    ) -> str:
        """The model as typed equations in the data's units. A hidden state is in those of the slope that it is."""
        width, (_, fixed, _, gains) = field.sizes[0], (part.numpy(force=True) for part in field.parts())
        names = [x if x.isidentifier() else f"`{x}`" for x in (*outputs, *(inputs[i] for i in self.acting))]
        names[self.measured : self.measured] = [f"hidden{i + 1}" for i in range(width - self.measured)]
        centres, scales = (
            np.r_[own, np.zeros(width - self.measured), np.take(driving, self.acting)]
            for own, driving in (
                (self.output_centres, self.input_centres),
                (self.output_scales, self.input_scales),
            )
        )
        for hidden in range(self.measured, width):
            scales[hidden] = scales[:width] @ fixed[:, 1 + hidden] * gains[hidden] / self.time
        lines = []
        for index, row in enumerate(output_map.feedthrough.numpy(force=True) if output_map else ()):
            gains = scales[index] * row / scales[width:]
            centres[index] -= gains @ centres[width:]
            parts = "".join(
                f" + {gain:.5g} * {name}" for gain, name in zip(gains, names[width:], strict=True)
            )
            lines.append(f"; {names[index]} = state{index + 1}{parts}".replace("+ -", "- "))
            names[index] = f"state{index + 1}"
        return field.text(names, centres, scales, self.time) + "".join(lines)

    @np.errstate(divide="ignore")
    def _scaled(self, outputs: np.ndarray) -> np.ndarray:
        count, values = outputs.shape[1], np.log(np.maximum(outputs, 0)) if self.logarithmic else outputs
        return (values - self.output_centres[:count]) / self.output_scales[:count]


class Physical(nn.Module):
    """A user's `equations`, which see the data's units, as a field in scaled ones; plus a `neural` term."""

    def __init__(self, equations: nn.Module, neural: nn.Module | None, units: Units) -> None:
        super().__init__()
        self.equations, self.neural, self.units = equations, neural, units

    def forward(self, t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        centre, scale, input_centre, input_scale, rate = self._like(x)
        driven = () if u is None else (torch.addcmul(input_centre, u, input_scale),)
        state, count = torch.addcmul(centre, x, scale), len(self.units.limits)
        if self.units.logarithmic:
            outputs, hidden = state[..., :count].exp(), state[..., count:]
            state, rate = (
                torch.cat([outputs, hidden], -1),
                rate / nn.functional.pad(outputs, (0, hidden.shape[-1]), value=1),
            )
        slope = self.equations(t * self.units.time + self.units.origin, state, *driven)
        if not isinstance(slope, Tensor) or slope.shape != x.shape:
            found = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else type(slope).__name__
            raise InputError(
                f"The field must return a tensor of the state's shape {tuple(x.shape)}, not {found}. The state "
                f"holds {setting('data.outputs')}, then {setting('model.latent')} hidden states; t has the shape "
                f"(batch, 1)."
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
                f"The field fails in {call} with y of shape {tuple(x.shape)}: {error!r}. y holds "
                f"{setting('data.outputs')}, "
                f"then {setting('model.latent')} hidden states, and u holds {setting('data.inputs')}."
            ) from None

    def _like(self, x: Tensor) -> tuple[Tensor, ...]:
        """Made anew at each call: a cache would be a side effect, which keeps a field off the kernels."""
        units = self.units
        rates = [units.time / scale for scale in units.output_scales]
        lists = (units.output_centres, units.output_scales, units.input_centres, units.input_scales, rates)
        return x.new_tensor([number for values in lists for number in values]).split(list(map(len, lists)))


def series_field(field: dict[str, Any] | None, equations: dict[str, Any] | None, units: Units) -> nn.Module:
    """A built-in `field`, a user's `equations`, or their sum."""
    if field is not None and field["kind"] == "terms":
        return TermField(field["state"], field["inputs"], field["degree"])
    built = None if field is None else build_field(field)
    if equations is not None:
        return Physical(build_field(equations), built, units)
    assert built is not None
    return built
