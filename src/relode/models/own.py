"""A user's module, which gets the run's `Integrator` if its constructor asks for one."""

from typing import Any

import torch
from torch import nn

from relode.models.base import Model
from relode.ode.integrator import Integrator
from relode.targets import build

INTEGRATOR = "integrator"  # the parameter by which it asks


def build_own(spec: dict[str, Any], integrator: Integrator | None) -> nn.Module:
    return build("model", spec | {INTEGRATOR: integrator} if integrator else spec, nn.Module)


class SelfTraining(Model):
    """A LightningModule with a `training_step`. Its checkpoints are Lightning's, with relode's keys added."""

    kind = "lightning"

    def __init__(
        self, network: dict[str, Any], solver: dict[str, Any] | None, integrator: Integrator | None = None
    ) -> None:
        """A run gives its `integrator`, and a checkpoint the `solver` of that."""
        super().__init__()
        self.layout, self.integrator = network, Integrator.from_spec(solver) if solver else integrator
        self.network: Any = build_own(network, self.integrator)

    def spec(self) -> dict[str, Any]:
        return {"network": self.layout, "solver": self.integrator and self.integrator.spec}

    def load_checkpoint(self, content: dict[str, Any], dtype: torch.dtype) -> None:
        """With the hooks of Lightning's `load_from_checkpoint`."""
        self.network.configure_model()
        self.network.to(dtype).on_load_checkpoint(content)
        self.network.load_state_dict(content["state_dict"], strict=self.network.strict_loading)
