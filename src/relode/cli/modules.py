"""From the settings to a LightningModule with its data, ready to fit."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from relode.cli.config.settings import Settings
from relode.cli.recipes.recipe import Recipe
from relode.cli.tasks import training_options
from relode.cli.training import make_callbacks
from relode.training.lightning import seed_all
from relode.training.plain.fit import ModuleFit
from relode.training.plain.saving import ModuleCheckpointIO
from relode.training.plain.step_loss import step_losses

RECIPES = {"custom": "own", "flow": "flow", "plan": "control", "policy": "control"}


class ModuleSetup:
    """Reads the data and builds the model."""

    def __init__(self, settings: Settings) -> None:
        seed_all(settings.seed)
        self.settings = settings
        self.recipe: Recipe = resolve_name(f"relode.cli.recipes.{RECIPES[settings.model.kind]}:recipe")(
            settings
        )
        self.model = self.recipe.model

    def fit(self, folder: Path, saved: dict[str, Any]) -> ModuleFit:
        integrator: Any = self.model.integrator
        fit = ModuleFit(
            model=self.model,
            data=self.recipe.data,
            options=self.settings.trainer,
            training=training_options(self.settings),
            io=ModuleCheckpointIO(folder, self.model, self.settings.stored(), saved),
            callbacks=make_callbacks(self.settings, lambda *step: (step_losses(*step), integrator)),
            defaults=self.recipe.defaults,
        )
        fit.notes += self.recipe.notes
        return fit
