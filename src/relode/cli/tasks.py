"""From the settings to the task that they describe. Each task is imported only when it is needed."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from relode.cli.config.pairs import STUDIES
from relode.cli.config.reading import read_settings
from relode.cli.config.settings import Settings
from relode.cli.stored import numeric_columns, with_columns
from relode.errors import InputError
from relode.optim.options import TrainingOptions
from relode.training.task import Task

BY_DATA = {"table": "table:TableTask", "shapes": "pictures:PicturesTask", "images": "pictures:PicturesTask"}
BY_DATA |= {"cubic": "cubic:CubicTask", "custom": "own_data:OwnDataTask"}


def make_task(settings: Settings, spec: dict[str, Any] | None = None) -> Task:
    """`spec` describes the stored model, if the task is to take its weights."""
    data, model, training = settings.data, settings.model, training_options(settings)
    check_function_trusted(settings)
    if data.kind == "series":
        return _series(settings, training, spec or {})
    is_relu = model.kind not in ("resnet", "custom")
    usual = BY_DATA.get(data.kind, "points:PointsTask")
    if is_relu:
        usual = "width3:Width3Task" if model.kind == "width3" else "constructed:ConstructedTask"
    task = resolve_name(
        f"relode.studies.{STUDIES[settings.study][0]}" if settings.study else f"relode.training.tasks.{usual}"
    )
    if changes := getattr(task, "changes", None):
        return task({name: make_task(_arm(settings, own, changes)) for name, own in changes.items()})
    torch.manual_seed(settings.seed)
    if is_relu:
        return task(training, model, data)
    if data.kind == "cubic":
        return task(training, settings.ode, model, data.points, data.end or 0)
    from relode.training.tasks.networks import Networks

    networks = Networks(model, settings.ode, training, settings.trust)
    if data.kind == "table":
        from relode.data.files import ReadOptions

        reading = ReadOptions(**data.reading(), counted=numeric_columns(spec or {}))
        return task(networks, with_columns(data, spec or {}), reading)
    return task(networks, data.custom or data)


def check_function_trusted(settings: Settings) -> None:
    function, source = settings.data.function or "", settings.resume or settings.run
    if ":" in function and source and not settings.trust:
        raise InputError(
            f"{Path(source)} would run the code {function[:60]!r}. If you trust it, add trust=true."
        )


def training_options(settings: Settings) -> TrainingOptions:
    trainer, optimizer = settings.trainer, settings.optimizer
    first_order_only = (
        optimizer.lr,
        optimizer.scheduler,
        trainer.gradient_clip_val,
        trainer.accumulate_grad_batches,
    )
    return TrainingOptions(
        seed=settings.seed,
        device=device_of(settings),
        optimizer=optimizer,
        needs_first_order=any(first_order_only),
        allows_gauss_newton=settings.ode.allows_gauss_newton
        and trainer.ranks == 1
        and not settings.model.kinetic,
        accumulate=trainer.accumulate_grad_batches or 1,
        batch_limits=trainer.batch_limits(),
        **{} if trainer.fast_dev_run else trainer.given("max_steps", "max_epochs", "min_steps", "min_epochs"),
    )


def device_of(settings: Settings) -> str:
    accelerator = settings.trainer.accelerator
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise InputError(f"trainer.accelerator={accelerator}, but PyTorch finds no CUDA device. Use cpu.")
    return "cuda" if accelerator not in (None, "cpu") and torch.cuda.is_available() else "cpu"


def _series(settings: Settings, training: TrainingOptions, spec: dict[str, Any]) -> Task:
    from relode.data.files import ReadOptions
    from relode.equations.files import read_equations
    from relode.identification.facts import SEARCH_VERSION, Facts
    from relode.identification.fitters import fitter_for
    from relode.identification.records.frames import read_files
    from relode.identification.request import Request
    from relode.training.tasks.series import SeriesTask

    data, trainer = with_columns(settings.data, spec), settings.trainer
    begun = Facts(**spec["facts"]) if spec else None
    reading = ReadOptions(**data.reading(), keep_empty=data.dt is not None, counted=numeric_columns(spec))
    torch.manual_seed(settings.seed)
    request = Request(
        tables=read_files(data.path or (), reading),
        text=read_equations(str(settings.field.path)) if settings.field.kind == "equations" else None,
        data=data,
        ensemble=settings.model,
        ode=settings.ode,
        training=training,
        # A resumed run keeps to whether it began with a limit on its steps, whatever limit it has now.
        is_limited=begun.limited
        if begun
        else bool(trainer.given("max_steps", "max_epochs") or trainer.fast_dev_run),
        max_time=trainer.seconds,
        begun=begun if begun and begun.search_version == SEARCH_VERSION else None,
    )
    return SeriesTask(fitter_for(request))


def _arm(settings: Settings, changes: dict[str, Any], every: dict[str, dict[str, Any]]) -> Settings:
    """The settings of one arm of a comparison. A key that `every` arm sets is not the user's to choose."""
    config, flat = settings.model_copy(update={"study": None}).stored(), settings.flat()
    for key, value in changes.items():
        group, _, name = key.partition(".")
        if key == "solver" and flat[key] != "euler":
            continue  # The user's own method serves every arm.
        is_chosen = flat.get(key) != {"field": "layer", "solver": "euler"}.get(key)
        if is_chosen and all(key in others for others in every.values()):
            raise InputError(f"{key} does not apply to the study {settings.study}, which varies it.")
        config[group][name or "kind"] = value
    return read_settings(config)
