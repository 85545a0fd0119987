"""From the settings to a user's LightningModule with its data, ready to fit."""

from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from relode.cli.config.pairs import PICTURES
from relode.cli.config.settings import Settings
from relode.cli.tasks import check_function_trusted, training_options
from relode.cli.training import make_callbacks
from relode.data.sets import DataSet
from relode.keys import Flat
from relode.models.integrators import chosen_integrator
from relode.models.own import SelfTraining
from relode.targets import build
from relode.training.lightning import seed_all
from relode.training.plain.data import BuiltInData
from relode.training.plain.fit import ModuleFit
from relode.training.plain.saving import ModuleCheckpointIO
from relode.training.plain.step_loss import step_losses


class ModuleSetup:
    """Reads the data and builds the model. `samples` is None unless the data are built in."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.samples = settings, None
        self.data: LightningDataModule | None = None
        integrator = None if settings.solver.kind == "none" else chosen_integrator(settings.ode, steps=1)
        seed_all(settings.seed)
        self.model = SelfTraining(settings.model.custom or {}, solver=None, integrator=integrator)
        if settings.data.custom:
            seed_all(settings.seed, 1)
            self.data = build("data module", settings.data.custom, LightningDataModule)
        elif settings.data.kind != "none":
            self.samples, batch_size = _built_in(settings, self.model.network)
            self.data = BuiltInData(self.samples, settings.data.batch_size or batch_size)

    def data_hash(self) -> str:
        """Empty for a user's data, which are known only once they are set up."""
        return self.samples.digest() if self.samples else ""

    def data_settings(self) -> Flat:
        if not isinstance(self.data, BuiltInData):
            return {}
        return self.data.data.settings | {"data.batch_size": self.data.batch_size}

    def fit(self, folder: Path, saved: dict[str, Any]) -> ModuleFit:
        integrator: Any = self.model.integrator
        fit = ModuleFit(
            model=self.model,
            data=self.data,
            options=self.settings.trainer,
            training=training_options(self.settings),
            io=ModuleCheckpointIO(folder, self.model, self.settings.stored(), saved),
            callbacks=make_callbacks(self.settings, lambda *step: (step_losses(*step), integrator)),
        )
        fit.notes += self.samples.notes if self.samples else []
        return fit


def _built_in(settings: Settings, module: Any) -> tuple[DataSet, int]:
    """The samples, and the task's usual size of a batch."""
    data = settings.data
    if data.kind in PICTURES:
        from relode.training.tasks.pictures import picture_preset, picture_set

        samples = picture_set(data, settings.seed)
        return samples, picture_preset(samples.train).batch_size or len(samples.train.inputs)
    if data.kind == "table":
        from pytorch_lightning.utilities.model_helpers import is_overridden

        from relode.data.files import ReadOptions
        from relode.training.tasks.table import plain_table_set

        rng = np.random.default_rng(settings.seed)
        return plain_table_set(
            data, ReadOptions(**data.reading()), rng, is_overridden("validation_step", module)
        )
    from relode.training.tasks.points import points_set

    check_function_trusted(settings)
    samples = points_set(data, settings.seed)
    return samples, len(samples.train.inputs)
