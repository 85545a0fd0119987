"""action=train for a LightningModule that trains itself."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import distributed

from relode.cli.config.settings import Settings
from relode.cli.modules import ModuleSetup
from relode.cli.process import own_torch_state
from relode.cli.ranks import joined_ranks, share_machine
from relode.cli.recording import RunRecord
from relode.cli.tasks import device_of
from relode.cli.training import make_logbook
from relode.errors import InputError
from relode.figures.style import save_figure
from relode.folder import LAST, MODEL
from relode.models.checkpoints import read_checkpoint, write_checkpoint
from relode.optim.stages.stage_run import DivergenceError
from relode.training.internals import checkpoint_of
from relode.training.logbook import Logbook
from relode.training.loggers import log_image
from relode.training.options import Rank
from relode.training.plain.data import training_data_hash
from relode.training.plain.fit import ModuleFit
from relode.training.plain.saving import Resuming
from relode.training.ranks import join
from relode.training.signals import Signals

# The parts of last.ckpt that a model does without.
TRAINING_STATE = ("optimizer_states", "lr_schedulers", "callbacks", "place", "logbook")


def train_module(settings: Settings, record: RunRecord, saved: dict[str, Any]) -> list[str]:
    folder, metrics, setup = record.folder, record.metrics, ModuleSetup(settings)
    fit, logbook, resuming = _prepared(setup, folder, saved, record.signals, record.title, is_first_rank=True)
    with logbook.kept():
        try:
            with ExitStack() as stack:
                rank = None
                if settings.trainer.ranks > 1:
                    rank = stack.enter_context(joined_ranks(settings, setup.recipe.data_hash, _help))
                    _agree(setup, (folder, saved))
                stack.callback(lambda: metrics.update(steps=fit.trainer.global_step if fit.trainer else 0))
                with record.signals.deferred():
                    fit.fit([resuming, logbook], logbook.loggers, rank)
        except DivergenceError as error:
            raise DivergenceError(f"{error}{_keep_last_good(folder)}") from None
        logbook.end_training(fit.trainer)
        record.signals.check()
        write_checkpoint(folder / MODEL, fit.io.described(checkpoint_of(fit.trainer, weights_only=True)))
        costs = fit.costs()
        metrics |= (
            {"data/hash": resuming.data_hash, "fit_seconds": costs["fit_seconds"]} | logbook.peaks | costs
        )
        refined = fit.score(logbook)
        notes = logbook.add_results(metrics)
        metrics |= refined
        summary = fit.summary()
        if taken := [key for key in summary.metrics if key in metrics or key == "error"]:
            raise InputError(
                f"The run has a metric '{taken[0]}' already. Give it another name in run_summary."
            )
        metrics |= summary.metrics
        images = {name: save_figure(folder, name, figure) for name, figure in summary.figures.items()}
        added = costs | logbook.peaks | refined | summary.metrics
        for logger in logbook.loggers if not settings.trainer.fast_dev_run else []:
            logger.log_metrics({key: x for key, x in added.items() if isinstance(x, float)}, fit.logged_step)
            for name, image in images.items():
                log_image(logger, name, image, fit.logged_step)
    for name, columns in (summary.tables | setup.recipe.tables).items():
        from relode.data.files import write_table

        write_table(folder / name, columns)
    if saved and not resuming.has_trained:
        notes.append(
            "The run's training had ended already. To train on, raise trainer.max_steps or max_epochs."
        )
    return fit.notes + notes


def assist(settings: Settings, signals: Signals) -> None:
    """The command of a rank other than 0: the first of another machine, or one that torchrun has started."""
    with own_torch_state(settings), signals.caught():
        share_machine(settings)
        setup = ModuleSetup(settings)
        with joined_ranks(settings, setup.recipe.data_hash, _help) as rank, signals.deferred():
            _train_beside(setup, rank, signals)
    print(f"Rank {rank.index} has ended its training. Rank 0 scores the model, and keeps the run.")


def _help(settings: Settings, rank: Rank, ready: Callable[[str], None]) -> None:
    """The work of a rank that the command has started."""
    setup = ModuleSetup(settings)
    ready(setup.recipe.data_hash)
    join(rank, device_of(settings))
    _train_beside(setup, rank, Signals())


def _train_beside(setup: ModuleSetup, rank: Rank, signals: Signals) -> None:
    folder, saved = _agree(setup, None)
    fit, logbook, resuming = _prepared(setup, folder, saved, signals, title=None, is_first_rank=False)
    fit.fit([resuming, logbook], logbook.loggers, rank)


def _prepared(
    setup: ModuleSetup,
    folder: Path,
    saved: dict[str, Any],
    signals: Signals,
    title: str | None,
    is_first_rank: bool,
) -> tuple[ModuleFit, Logbook, Resuming]:
    settings, fit = setup.settings, setup.fit(folder, saved)
    logbook = make_logbook(
        settings,
        folder,
        used=lambda: fit.settings() | setup.recipe.settings,
        spent=fit.meter.spent,
        saved=saved.get("logbook"),
        # Lightning logs a step under the number of those before it.
        step=saved["place"]["counters"]["stepped_batches"] - 1 if saved else -1,
        title=title,
        is_first_rank=is_first_rank,
    )
    resuming = Resuming(
        path=None if settings.trainer.enable_checkpointing is False else folder / LAST,
        io=fit.io,
        logbook=logbook,
        signals=signals,
        seed=settings.seed,
        hash_data=lambda trainer: setup.recipe.data_hash or training_data_hash(trainer),
        compares_data=settings.data.is_the_users,
    )
    return fit, logbook, resuming


def _agree(setup: ModuleSetup, run: tuple[Path, dict[str, Any]] | None) -> tuple[Path, dict[str, Any]]:
    """All ranks must have rank 0's settings and data. They get its `run`: the folder, and what last.ckpt holds."""
    each: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(each, setup.settings.flat() | {"data.path": setup.recipe.data_hash})
    for index, settings in enumerate(each):
        for key in sorted(settings.keys() | each[0].keys()):
            if settings.get(key) != each[0].get(key):
                raise InputError(f"Rank {index} has another {key} than rank 0. Give every machine the same.")
    distributed.broadcast_object_list(shared := [run])
    assert shared[0] is not None
    return shared[0]


def _keep_last_good(folder: Path) -> str:
    if not (folder / LAST).exists():
        return ""
    saved = read_checkpoint(folder / LAST, trust=True)  # It has been opened already, or was just written.
    write_checkpoint(
        folder / MODEL, {key: value for key, value in saved.items() if key not in TRAINING_STATE}
    )
    return f" The model of step {saved['global_step']} is kept in {folder}."
