"""What a checkpoint needs of a model."""

import pkgutil
from typing import Any, ClassVar

import torch
from torch import nn

from relode.errors import InputError
from relode.ode.integrator import Integrator

# The stable names under which checkpoints know the models.
KINDS = {
    "table": "relode.models.predictors:TablePredictor",
    "images": "relode.models.predictors:ImagePredictor",
    "trajectory": "relode.models.trajectory:Trajectory",
    "series": "relode.identification.blackbox.model:SeriesModel",
    "equations": "relode.identification.mechanistic.model:EquationModel",
    "module": "relode.models.predictors:ModulePredictor",
    "lightning": "relode.models.own:SelfTraining",
    "relu": "relode.models.relu:ReluNet",
}


class Model(nn.Module):
    """A whole network in the data's own units. `type(model)(**model.spec())` rebuilds all but its tensors."""

    kind: ClassVar[str]
    integrator: Integrator | None = None

    def spec(self) -> dict[str, Any]:
        """The constructor's arguments, as plain containers of numbers and text."""
        raise NotImplementedError

    def load_checkpoint(self, content: dict[str, Any], dtype: torch.dtype) -> None:
        """Casting first keeps the stored digits, whatever the default dtype."""
        self.to(dtype).load_state_dict(content["state"])


def rebuild(kind: str, spec: dict[str, Any]) -> Model:
    if kind not in KINDS:
        raise InputError(f"This release knows no model of the kind '{kind}'. Upgrade relode.")
    return pkgutil.resolve_name(KINDS[kind])(**spec)
