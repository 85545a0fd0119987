import math
from collections.abc import Sequence

import torch
from torch import Tensor

from relode.errors import InputError
from relode.ode.fields.layer import LayerField


class AntisymmetricField(LayerField):
    """y′ = σ((K − Kᵀ − γI)·y + b), after Haber and Ruthotto (2017).

    With an increasing σ the Jacobian's eigenvalues lie on the imaginary axis, so signals neither grow nor
    fade. The `damping` γ moves them a little to the left, where explicit methods are stable.
    """

    def __init__(
        self,
        width: int,
        nodes: int = 1,
        horizon: float = 1.0,
        activation: str = "tanh",
        *,
        control: str = "piecewise_constant",
        damping: float = 0.01,
    ) -> None:
        super().__init__(width, nodes, horizon, activation, control=control)
        if not 0 <= damping < math.inf:
            raise InputError(f"damping must be zero or more, not {damping!r}.")
        self.damping = damping

    def expand(self, *stored: Tensor) -> Sequence[Tensor]:
        weight, bias = stored
        identity = torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device)
        return weight - weight.mT - self.damping * identity, bias
