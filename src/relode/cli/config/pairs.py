"""Choices that make no sense together, and settings that would have no effect."""

from collections.abc import Mapping

from relode.cli.config.groups import options
from relode.cli.config.settings import Settings
from relode.errors import InputError, UnusedSettingError, suggest
from relode.optim.options import SECOND_ORDER
from relode.training.options import FIXED_IN_STAGES

PICTURES = ("shapes", "images")
TRAJECTORIES = ("cubic", "series")
FILES = ("table", "series", "images", "control")
POINTS = ("circle", "peaks", "swiss_roll")
DENSITIES = ("gaussians", "roll", "checkerboard")
CONTROL_PROBLEMS = ("control", "corridor", "pendulum")
# The built-in models that are plain LightningModules: the data that each takes, and the keys of its field.
MODULES = {
    "flow": ((*DENSITIES, "table"), ("hidden", "activation")),
    "policy": (CONTROL_PROBLEMS, ("hidden", "control", "nodes")),
    "plan": (CONTROL_PROBLEMS, ("control", "nodes")),
}
# The model that these data bring, unless another is chosen.
BROUGHT_MODELS = dict.fromkeys(DENSITIES, "flow") | dict.fromkeys(CONTROL_PROBLEMS, "policy")
# The experiments that compare several models in one run: each one's class, and the models that it takes.
STUDIES = {
    "adjoint_study": ("adjoint:AdjointStudy", ["resnet"]),
    "flow_study": ("flows:FlowStudy", ["flow"]),
    "straight_paths": ("resnets:StraightPaths", ["resnet"]),
    "controls": ("resnets:Controls", ["resnet"]),
    "multilevel": ("resnets:Multilevel", ["resnet"]),
    "propagation": ("resnets:Propagation", ["resnet"]),
    "stable_fields": ("resnets:StableFields", ["resnet"]),
    "widths": ("resnets:Widths", ["resnet"]),
    "sensitivity_pattern": ("resnets:SensitivityPattern", ["resnet"]),
    "takagi_family": ("relu:TakagiFamily", ["takagi"]),
    "parabolas": ("relu:Parabolas", ["square"]),
    "activations": ("relu:Activations", ["square", "takagi"]),
    "error_by_depth": ("relu:ErrorByDepth", ["square"]),
    "trained_by_start": ("relu:TrainedByStart", ["width3"]),
}


def check_pairs(settings: Settings) -> None:
    if settings.action not in ("train", "gradcheck") or settings.run or settings.resume:
        return
    _check_data(settings)
    if settings.model.kind not in ("custom", *MODULES):  # What a user's model takes depends on its class.
        check_staged(settings)
    if settings.model.kind in MODULES:
        _check_module(settings)
        check_numerics(settings)
    elif settings.model.kind == "resnet":
        _check_resnet(settings)
        check_numerics(settings)
    elif settings.model.kind == "custom":
        _check_own_model(settings)
    else:
        _check_relu(settings)
    if settings.study is not None:
        _check_study(settings, settings.study)
    _check_trainer(settings)


def _refuse(given: Mapping[str, object], subject: str, remedy: str) -> None:
    for key, value in given.items():
        if value is not None:
            raise UnusedSettingError(f"{key} does not apply to {subject}. {remedy}", key)


def refuse_groups(settings: Settings, usual: Mapping[str, str], subject: str, remedy: str) -> None:
    """For a model that has no use for these groups: they may only be left at their `usual` options."""
    for key, value in settings.flat().items():
        if key in usual and value != usual[key]:
            raise UnusedSettingError(f"{key}={value} does not apply to {subject}. {remedy}", key)
        if (group := key.partition(".")[0]) in usual and key != group:
            raise UnusedSettingError(
                f"{key} does not apply to {subject}. {remedy}", group if key.endswith("._target_") else key
            )


def check_staged(settings: Settings) -> None:
    """For all models but a LightningModule that trains itself."""
    if settings.data.kind == "none":
        raise InputError("A run needs a data set. Choose one with data=OPTION.")
    if model := BROUGHT_MODELS.get(settings.data.kind):
        raise InputError(f"data={settings.data.kind} has nothing to predict. Use model={model}.")
    for key, (allowed, reason) in FIXED_IN_STAGES.items():
        if (value := getattr(settings.trainer, key)) not in (None, *allowed):
            raise InputError(
                f"trainer.{key}={value} is for a LightningModule of your own, not for relode's tasks. {reason}"
            )


def _within(settings: Settings, group: str, *names: str) -> dict[str, object]:
    return {f"{group}.{name}": value for name, value in getattr(settings, group).given(*names).items()}


def _check_data(settings: Settings) -> None:
    data = settings.data
    if data.kind not in ("table", "series"):
        _refuse(
            _within(settings, "data", *data.reading()), f"data={data.kind}", "It is for data=table or series."
        )
    if data.kind == "table":
        _refuse(_within(settings, "data", "timezone"), "data=table", "It is for data=series.")
    if data.kind in FILES and data.path is None:
        raise InputError(f"data={data.kind} needs a file. Name it with data.path=FILE.")
    if data.kind != "series" and len(data.path or ()) > 1:
        raise InputError(
            f"data={data.kind} reads one path, not {len(data.path or ())}; only data=series takes several."
        )
    if data.kind == "table" and not data.target and settings.model.kind != "flow":
        raise InputError("data=table needs the column to predict. Name it with data.target=COLUMN.")
    tasks = ("classification", "segmentation" if data.kind == "shapes" else "regression")
    if data.task not in (None, *tasks):
        raise InputError(f"data={data.kind} has no task {data.task}. Use data.task={' or '.join(tasks)}.")
    if data.function is not None and data.coefficients is not None:
        raise InputError("Give either data.function or data.coefficients, not both.")


def _check_trainer(settings: Settings) -> None:
    trainer, optimizer = settings.trainer, settings.optimizer
    if optimizer.kind in SECOND_ORDER:
        unused = _within(settings, "trainer", "gradient_clip_val", "accumulate_grad_batches")
        unused |= _within(settings, "optimizer", "scheduler")
        _refuse(unused, f"optimizer={optimizer.kind}", "It is for optimizer=adam or sgd.")
    if not trainer.gradient_clip_val:
        unused = _within(settings, "trainer", "gradient_clip_algorithm")
        _refuse(unused, "a run without clipping", "Set trainer.gradient_clip_val.")
    for unit in ("steps", "epochs"):
        least, most = getattr(trainer, f"min_{unit}"), getattr(trainer, f"max_{unit}")
        if least and most is not None and least > most:
            raise InputError(f"trainer.min_{unit}={least} is above trainer.max_{unit}={most}. Lower it.")
    if trainer.overfit_batches:
        unused = _within(settings, "trainer", "limit_train_batches", "limit_val_batches")
        _refuse(unused, "trainer.overfit_batches", "That sets it.")
    if optimizer.kind == "none":
        # Limits on the length get a note instead, so that a sweep can hold them fixed.
        kept: tuple[str, ...] = (
            "max_steps",
            "max_epochs",
            "max_time",
            "log_every_n_steps",
            "accelerator",
            "precision",
            "deterministic",
        )
        kept += (
            "devices",
            "strategy",
            "fast_dev_run",
            "logger",
            "enable_progress_bar",
            "enable_checkpointing",
        )
        unused = _within(settings, "trainer", *(key for key in type(trainer).model_fields if key not in kept))
        _refuse(unused, f"model={settings.model.kind}, which is not trained", "model=width3 is.")


def _check_study(settings: Settings, study: str) -> None:
    if study not in STUDIES:
        raise InputError(f"'{study}' is not a study. {suggest(study, STUDIES)}")
    (name, models), data, model = STUDIES[study], settings.data, settings.model.kind
    if name.startswith("resnets:") and (
        data.kind not in POINTS or data.task == "regression" or model != "resnet"
    ):
        raise InputError(f"The study {study} classifies data={' or '.join(POINTS)} with a ResNet.")
    if model not in models:
        raise InputError(f"The study {study} takes model={' or '.join(models)}, not model={model}.")
    if study == "flow_study":
        _check_flow_study(settings)
    if study != "adjoint_study":
        return
    refused = {f"data={data.kind}": (data.kind != "cubic", "It fits data=cubic.")}
    if settings.action == "train":
        solver, gradient, optimizer = settings.solver, settings.gradient.kind, settings.optimizer.kind
        refused |= {
            f"solver={solver.kind}": (
                solver.adaptive,
                "solver sets its direct arm, which takes fixed steps.",
            ),
            f"gradient={gradient}": (gradient != "direct", "Each arm has its own gradient."),
            f"optimizer={optimizer}": (
                optimizer in ("auto", *SECOND_ORDER),
                "Its arms share optimizer=adam or sgd.",
            ),
            "trainer.precision=32": (settings.trainer.is_float32, "Its Taylor tests need float64."),
        }
    for choice, (is_refused, remedy) in refused.items():
        _refuse({choice: is_refused or None}, "the adjoint study", remedy)


def _check_flow_study(settings: Settings) -> None:
    unused = _within(settings, "trainer", "gradient_clip_val", "accumulate_grad_batches")
    unused |= _within(settings, "optimizer", "scheduler")
    _refuse(unused, "the flow study", "Its arms are trained side by side, and alike.")
    if settings.action == "train" and (settings.solver.adaptive or settings.gradient.kind != "direct"):
        raise InputError(
            "In the flow study, solver and gradient are the direct arm's, which takes fixed steps."
        )


def _check_module(settings: Settings) -> None:
    kind, trainer, optimizer = settings.model.kind, settings.trainer, settings.optimizer.kind
    subject, (data, field_keys) = f"model={kind}", MODULES[kind]
    if settings.data.kind not in data:
        raise InputError(f"{subject} takes data={' or '.join(data)}, not data={settings.data.kind}.")
    if settings.field.kind != "mlp":
        raise UnusedSettingError(
            f"field={settings.field.kind} does not apply to {subject}. It has field=mlp.", "field"
        )
    unused = _within(settings, "field", *(key for key in options("field")["mlp"] if key not in field_keys))
    _refuse(unused, subject, f"It takes {', '.join(f'field.{key}' for key in field_keys)}.")
    if kind == "plan":
        refuse_groups(settings, {"optimizer": "auto"}, subject, "Its candidates are improved by BFGS.")
        unused = _within(settings, "data", "batch_size")
        unused |= _within(settings, "trainer", "gradient_clip_val", "accumulate_grad_batches")
        _refuse(unused, subject, "It has one start, and no batches.")
    elif optimizer in SECOND_ORDER:
        raise InputError(
            f"optimizer={optimizer} cannot follow the random batches of {subject}. Use adam or sgd."
        )
    if kind == "flow":
        unused = _within(settings, "data", "target", "task")
        _refuse(unused, subject, "It learns the density of data.inputs, by default all columns of numbers.")
    elif trainer.is_float32:
        raise InputError(f"{subject} trains in float64, which an unstable plant needs.")


def _check_own_model(settings: Settings) -> None:
    if settings.data.kind in CONTROL_PROBLEMS:
        raise InputError(f"data={settings.data.kind} holds no samples. Use model=policy or plan.")
    if settings.data.kind in TRAJECTORIES:
        raise InputError(
            f"data={settings.data.kind} fits an ODE, not a model from samples to predictions. Give your module as the "
            "field instead."
        )


def _check_relu(settings: Settings) -> None:
    subject = f"model={settings.model.kind}"
    if settings.data.kind != "function":
        raise InputError(f"{subject} takes data=function only. data={settings.data.kind} needs model=resnet.")
    usual = {"field": "none", "solver": "none", "backend": "torch" if settings.backend == "torch" else "auto"}
    remedy = "It solves no ODE; model=resnet does."
    refuse_groups(settings, usual, subject, remedy)
    if settings.gradient.kind != "direct":
        raise UnusedSettingError(
            f"gradient={settings.gradient.kind} does not apply to {subject}. {remedy}", "gradient"
        )
    if settings.model.kind != "width3" and settings.optimizer.kind != "none":
        raise UnusedSettingError(
            f"{subject} is set by hand and takes no optimizer. model=width3 is the trainable net.",
            "optimizer",
        )


def _check_resnet(settings: Settings) -> None:
    data, field = settings.data.kind, settings.field.kind
    if "none" in (field, settings.solver.kind, settings.optimizer.kind):
        raise InputError("model=resnet needs a field, a solver and an optimizer.")
    if field == "equations" and data != "series":
        raise InputError(
            f"field=equations is fitted to measurements over time: data=series, not data={data}."
        )
    if field == "equations" and settings.field.path is None:
        raise InputError(
            "field=equations needs the text file with the equations. Name it with field.path=FILE."
        )
    if data in PICTURES and field not in ("conv", "custom"):
        raise InputError(f"data={data} holds pictures, which need field=conv or your own, not field={field}.")
    if data not in (*PICTURES, "custom") and field == "conv":
        raise InputError(f"field=conv is for data=shapes or images. data={data} takes field=layer or mlp.")
    if data != "series":
        unused = _within(settings, "model", "latent", "ensemble", "neural_term", "effort")
        _refuse(unused, f"data={data}", "It is for data=series.")
    else:
        timeless = {
            "field.nodes": (settings.field.nodes or 1) > 1 or None,
            "field.control": settings.field.control not in (None, "constant") or None,
            "model.smoothness": settings.model.smoothness,
        }
        subject = "data=series: weights that change with time could not predict past the data"
        _refuse(timeless, subject, "Put what changes in data.inputs.")
    if data in TRAJECTORIES:
        unused = _within(settings, "model", "levels", "start", "blocks", "skip", "kinetic")
        _refuse(unused, f"data={data}", "It is for classification, regression and segmentation.")
        if field != "custom":
            unused = _within(settings, "field", "width", "horizon")
            _refuse(unused, f"data={data}", "The data fix the state and the time span.")
    if settings.model.kinetic and settings.optimizer.kind == "gauss_newton":
        raise InputError("optimizer=gauss_newton has no residuals for model.kinetic. Use lbfgs or adam.")
    if settings.model.blocks and settings.field.width and field != "custom":
        raise InputError("Give either model.blocks, the widths of all blocks, or field.width, not both.")
    if settings.field.control == "constant" and settings.field.nodes != 1:
        _refuse(_within(settings, "field", "nodes"), "field.control=constant", "It has one node.")
    if settings.model.skip is False:
        _check_classical(settings)
    if field == "custom":
        unused = _within(settings, "model", "blocks", "smoothness", "levels")
        _refuse(unused, "a field of your own", "It needs a built-in field.")


def _check_classical(settings: Settings) -> None:
    subject, remedy = "model.skip=false", "A classical network has solver.steps plain layers, and is no ODE."
    usual = {"field": ("layer", "conv"), "solver": ("euler",), "gradient": ("direct",)}
    kinds = {group: getattr(settings, group).kind for group in usual}
    _refuse(
        {f"{group}={kind}": True for group, kind in kinds.items() if kind not in usual[group]},
        subject,
        remedy,
    )
    unused = _within(settings, "field", "nodes", "horizon", "control") | _within(
        settings, "solver", "max_step"
    )
    unused |= _within(settings, "model", "levels", "smoothness", "kinetic") | {
        "backend=fused": settings.backend == "fused" or None
    }
    _refuse(unused, subject, remedy)


def check_numerics(settings: Settings) -> None:
    solver, gradient = settings.solver, settings.gradient.kind
    if solver.kind == "leapfrog" and settings.field.kind != "hamiltonian" and settings.model.kind != "custom":
        raise InputError(
            f"solver=leapfrog serves field=hamiltonian only. field={settings.field.kind} takes any other solver."
        )
    if settings.optimizer.kind == "gauss_newton" and not settings.ode.allows_gauss_newton:
        raise InputError(
            f"optimizer=gauss_newton needs a fixed-step solver and gradient=direct, not solver={solver.kind} with "
            f"gradient={gradient}. Use solver=rk4 gradient=direct, or optimizer=adam, sgd or lbfgs."
        )
    methods = [name for name in options("solver") if name != "auto"]
    if (method := settings.gradient.solver) not in (None, *methods):
        raise InputError(f"gradient.solver={method} is no method. {suggest(method, methods)}")
    method = method or solver.kind
    is_adaptive = "rtol" in options("solver").get(method, ())
    unused = _within(settings, "gradient", *(["steps"] if is_adaptive else ["rtol", "atol"]))
    _refuse(
        unused, method, f"Name {'a fixed-step' if is_adaptive else 'an adaptive'} method in gradient.solver."
    )
