"""A user's module, which gets the run's `Integrator` if its constructor asks for one."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from relode.errors import InputError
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
        """With the hooks of Lightning's `load_from_checkpoint`, after `setup` if layers are missing.

        That is not called otherwise, since it may read data that are no longer there.
        """
        network, state, failure = self.network, content["state_dict"], None
        if not _fits(network, state):
            try:
                network.setup(stage="fit")
            except Exception as error:  # It matters only if configure_model does not build them either.
                failure = " ".join(str(error).split())[:200].rstrip(".")
        network.configure_model()
        network.to(dtype).on_load_checkpoint(content)
        if failure and network.strict_loading and not _fits(network, content["state_dict"]):
            raise InputError(
                f"{type(network).__name__} builds layers in a setup that fails outside a run: {failure}. Give "
                "its constructor the sizes that they need."
            )
        network.load_state_dict(content["state_dict"], strict=network.strict_loading)


def _fits(network: nn.Module, state: dict[str, Any]) -> bool:
    own = network.state_dict()
    return own.keys() == state.keys() and all(
        is_lazy(value) or value.shape == state[name].shape
        for name, value in own.items()
        if isinstance(value, torch.Tensor)
    )
