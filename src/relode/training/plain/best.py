"""Early stopping that ends on the best weights."""

import copy
import math
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer


class KeepBest(Callback):
    """The module `note`s its validation scores. If the last was not the lowest, it gets the weights of that one back.

    Training stops once `patience` validations in a row were worse than the best by over `margin`. Smaller setbacks are
    noise.
    """

    def __init__(self, margin: float = math.inf, patience: int = 1) -> None:
        self.margin, self.patience = margin, patience
        self.lowest, self.latest, self.setbacks, self.weights = math.inf, math.inf, 0, dict[str, Any]()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("lowest", "latest", "setbacks", "weights")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})

    def note(self, module: LightningModule, score: float) -> None:
        """The score of the module's present weights. Only those of training count."""
        if module.trainer.state.fn != "fit" or module.trainer.sanity_checking:
            return
        self.latest = score
        if score < self.lowest:
            self.lowest, self.weights = score, copy.deepcopy(module.state_dict())
        self.setbacks = self.setbacks + 1 if score > self.lowest + self.margin else 0
        module.trainer.should_stop |= self.setbacks >= self.patience

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.latest > self.lowest:
            module.load_state_dict(self.weights)
