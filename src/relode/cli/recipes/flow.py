"""model=flow, and its study."""

from relode.cli.config.settings import Settings
from relode.cli.recipes.recipe import Recipe
from relode.data.densities import density_set
from relode.data.files import ReadOptions
from relode.data.sets import DataSet
from relode.models.integrators import chosen_integrator
from relode.models.own import SelfTraining
from relode.training.flows.data import DensityData
from relode.training.plain.optimizers import Defaults

# About a minute on two cores. The study trains three flows, one of them by a far dearer gradient.
TRAINING_STEPS, STUDY_STEPS, BATCH_SIZE, RATE = 2000, 600, 512, 0.01
SOLVER_STEPS, ACTIVATION, KINETIC = 8, "sin", 0.0
LEAST_WIDTH, UNITS_PER_COLUMN = 48, 3  # of the two hidden layers, which must be wider than the points
# The exact trace costs a pass for each column, so with more it is Hutchinson's. Two hidden layers have a closed form,
# which is as cheap as his estimate in any number of columns.
MOST_EXACT_COLUMNS, LAYERS_OF_THE_CLOSED_FORM = 4, 2


def read_points(settings: Settings) -> DataSet:
    return density_set(settings.data, ReadOptions(**settings.data.reading()), settings.seed)


def recipe(settings: Settings) -> Recipe:
    points, model, field = read_points(settings), settings.model, settings.field
    columns = points.spec["columns"]
    hidden = [max(LEAST_WIDTH, UNITS_PER_COLUMN * len(columns))] * 2 if field.hidden is None else field.hidden
    is_exact_cheap = len(columns) <= MOST_EXACT_COLUMNS or len(hidden) == LAYERS_OF_THE_CLOSED_FORM
    network = {
        "_target_": "relode.studies.flows.FlowStudy" if settings.study else "relode.NormalisingFlow",
        "columns": columns,
        "hidden": hidden,
        "activation": field.activation or ACTIVATION,
        "kinetic": KINETIC if model.kinetic is None else model.kinetic,
        "trace": model.trace or ("exact" if is_exact_cheap else "hutchinson"),
    }
    data = DensityData(points, settings.data.batch_size or BATCH_SIZE)
    used = {f"field.{key}": network[key] for key in ("hidden", "activation")}
    used |= {f"model.{key}": network[key] for key in ("kinetic", "trace")}
    steps = STUDY_STEPS if settings.study else TRAINING_STEPS
    return Recipe(
        model=SelfTraining(
            network, solver=None, integrator=chosen_integrator(settings.ode, steps=SOLVER_STEPS)
        ),
        data=data,
        data_hash=points.digest(),
        defaults=Defaults(epochs=round(steps / data.batches), lr=RATE),
        settings=points.settings | used | {"data.batch_size": data.batch_size},
        notes=points.notes,
        tables=points.tables(),
    )
