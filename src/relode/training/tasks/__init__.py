"""The task that the settings describe. Each is imported only when it is needed."""

import pkgutil

import torch

from relode.config.settings import Settings
from relode.errors import InputError, suggest
from relode.training.task import Task

BY_DATA = {
    "circle": "points:PointsTask",
    "peaks": "points:PointsTask",
    "swiss_roll": "points:PointsTask",
    "function": "points:PointsTask",
    "table": "table:TableTask",
    "shapes": "pictures:PicturesTask",
    "images": "pictures:PicturesTask",
    "cubic": "cubic:CubicTask",
    "series": "series:SeriesTask",
}
BY_MODEL = {
    "square": "constructed:ConstructedTask",
    "polynomial": "constructed:ConstructedTask",
    "takagi": "constructed:ConstructedTask",
    "self_similar": "constructed:ConstructedTask",
    "width3": "width3:Width3Task",
}
# Experiments that compare several models in one run.
STUDIES: dict[str, str] = {
    "adjoint_study": "adjoint_study:AdjointStudy",
    "controls": "comparisons:Controls",
    "multilevel": "comparisons:Multilevel",
    "propagation": "comparisons:Propagation",
    "stable_fields": "comparisons:StableFields",
    "widths": "comparisons:Widths",
    "sensitivity_pattern": "comparisons:SensitivityPattern",
    "takagi_family": "relu_studies:TakagiFamily",
    "parabolas": "relu_studies:Parabolas",
    "activations": "relu_studies:Activations",
    "error_by_depth": "relu_studies:ErrorByDepth",
    "trained_by_start": "relu_studies:TrainedByStart",
}


def make_task(settings: Settings) -> Task:
    if settings.study is not None and settings.study not in STUDIES:
        raise InputError(f"'{settings.study}' is not a study. {suggest(settings.study, STUDIES)}")
    name = (
        STUDIES.get(settings.study or "") or BY_MODEL.get(settings.model.kind) or BY_DATA[settings.data.kind]
    )
    task = pkgutil.resolve_name(f"{__name__}.{name}")
    torch.manual_seed(settings.seed)
    return task(settings)
