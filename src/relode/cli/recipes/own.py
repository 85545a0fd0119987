"""A user's LightningModule, on their data or on ours."""

from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.model_helpers import is_overridden

from relode.cli.config.pairs import DENSITIES, PICTURES
from relode.cli.config.settings import Settings
from relode.cli.recipes.recipe import Recipe
from relode.cli.tasks import check_function_trusted
from relode.data.sets import DataSet
from relode.models.integrators import chosen_integrator
from relode.models.own import SelfTraining
from relode.targets import build
from relode.training.lightning import seed_all
from relode.training.plain.data import BuiltInData


def recipe(settings: Settings) -> Recipe:
    integrator = None if settings.solver.kind == "none" else chosen_integrator(settings.ode, steps=1)
    model = SelfTraining(settings.model.custom or {}, solver=None, integrator=integrator)
    if settings.data.custom:
        seed_all(settings.seed, 1)
        return Recipe(model=model, data=build("data module", settings.data.custom, LightningDataModule))
    if settings.data.kind == "none":
        return Recipe(model=model)
    samples, usual_size = _built_in(settings, model.network)
    batch_size = settings.data.batch_size or usual_size
    return Recipe(
        model=model,
        data=BuiltInData(samples, batch_size),
        data_hash=samples.digest(),
        settings=samples.settings | {"data.batch_size": batch_size},
        notes=samples.notes,
        tables=samples.tables(),
    )


def _built_in(settings: Settings, module: Any) -> tuple[DataSet, int]:
    """The samples, and the task's usual size of a batch."""
    data = settings.data
    if data.kind in PICTURES:
        from relode.training.tasks.pictures import picture_preset, picture_set

        samples = picture_set(data, settings.seed)
        return samples, picture_preset(samples.train).batch_size or len(samples.train.inputs)
    if data.kind in DENSITIES:
        from relode.cli.recipes.flow import BATCH_SIZE, read_points

        return read_points(settings), BATCH_SIZE
    if data.kind == "table":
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
