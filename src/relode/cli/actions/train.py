"""action=train: fit the model, score it, and draw it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from relode.cli.actions.train_module import train_module
from relode.cli.config.settings import Settings
from relode.cli.migration import migrated
from relode.cli.own_model import trains_itself
from relode.cli.ranks import joined_ranks, share_machine
from relode.cli.recording import RunRecord
from relode.cli.tasks import device_of, make_task
from relode.cli.training import make_training
from relode.errors import InputError
from relode.folder import LAST, MODEL, check_finite
from relode.models.checkpoints import describe, read_checkpoint, versions, write_checkpoint
from relode.ode.fields.base import ControlledField
from relode.optim.stages.stage_run import DivergenceError
from relode.storage import write_bytes
from relode.training.callbacks.saving import LastCheckpoint
from relode.training.ddp import DataParallel
from relode.training.options import Rank
from relode.training.ranks import join
from relode.training.task import Task
from relode.training.trainer import Training


def train(settings: Settings, record: RunRecord) -> list[str]:
    record.metrics |= {f"versions/{name}": version for name, version in versions().items()}
    saved = _saved(settings, record)
    notes = _choose_threads(settings, saved.get("threads"))
    is_module = saved["kind"] == "lightning" if saved else trains_itself(settings)
    notes = (train_module if is_module else _train_stages)(settings, record, saved) + notes
    check_finite(record.metrics, "The model is saved, but")
    if settings.trainer.fast_dev_run and "steps" in record.metrics:
        notes.append(
            "trainer.fast_dev_run only tries the run out: its scores mean nothing, and nothing is logged."
        )
    return notes


def _train_stages(settings: Settings, record: RunRecord, saved: dict[str, Any]) -> list[str]:
    folder, metrics = record.folder, record.metrics
    saved, notes = migrated(settings, saved)
    with closing(make_task(settings, saved.get("spec"))) as task:
        if saved and settings.data.is_the_users and saved.get("data_hash") != task.data_hash:
            raise InputError(
                f"{task.what_changed(saved['spec'])} have changed since {LAST} was written. Restore them, or start "
                "a new run."
            )
        metrics["data/hash"] = task.data_hash
        with ExitStack() as kept:
            training = _fit(settings, task, saved, record, kept)
            write_checkpoint(folder / MODEL, describe(task.model, settings.stored()))
            training.test()
    results = training.module.results
    metrics |= {"fit_seconds": results["fit_seconds"]} | training.logbook.peaks | results
    if training.callbacks:
        notes += training.logbook.add_results(metrics, left_out=training.module.own_keys)
    for name, columns in task.tables().items():
        from relode.data.files import write_table

        write_table(folder / name, columns)
    for name, text in task.texts().items():
        write_bytes(folder / name, text.encode(errors="replace"))
    return task.notes + notes + _without_effect(settings, task)


def _fit(
    settings: Settings, task: Task, saved: dict[str, Any], record: RunRecord, kept: ExitStack
) -> Training:
    """The logbook stays open as long as `kept` does."""
    folder, signals, ranks = record.folder, record.signals, None
    try:
        with ExitStack() as stack:
            if settings.trainer.ranks > 1:
                task.check_shareable()
                ranks = DataParallel(
                    stack.enter_context(joined_ranks(settings, task.data_hash, _help, saved, folder))
                )
            training = make_training(settings, task, saved, folder, record.title)
            kept.enter_context(training.logbook.kept())
            path = None if settings.trainer.enable_checkpointing is False else folder / LAST
            last = LastCheckpoint(path, signals, training.stateful(), training.logbook)
            sequence = training.module.sequence
            if sequence.run:
                stack.callback(lambda: record.metrics.update(steps=sequence.step))
                with signals.deferred():
                    training.fit([last], saved.get("others", {}), ranks)
            elif saved.get("course"):
                _note_ended(settings, task, sequence.step)
    except DivergenceError as error:
        write_checkpoint(folder / MODEL, describe(task.model, settings.stored()))
        raise DivergenceError(f"{error} The last good model is kept in {folder}.") from None
    last.save(training.module)
    signals.check()
    return training


def _help(
    settings: Settings, rank: Rank, ready: Callable[[str], None], saved: dict[str, Any], folder: Path
) -> None:
    """The work of a rank other than 0."""
    task = make_task(settings, saved.get("spec"))
    ready(task.data_hash)
    join(rank, device_of(settings))
    training = make_training(settings, task, saved, folder, is_first_rank=False)
    if training.module.sequence.run:
        training.fit([], saved.get("others", {}), DataParallel(rank))


def _note_ended(settings: Settings, task: Task, steps: int) -> None:
    if (most := settings.trainer.max_steps) is not None and most < steps:
        raise InputError(f"The run has taken {steps} steps already. Raise trainer.max_steps.")
    task.notes.append(
        f"The run's training had ended already. To train on, give a trainer.max_steps above {steps}."
    )


def _without_effect(settings: Settings, task: Task) -> list[str]:
    """These are not refused, so that a sweep over the models, the controls or their nodes can hold them fixed."""
    notes = []
    if not task.stage_count:
        unused = settings.trainer.given("max_steps", "max_epochs", "max_time", "log_every_n_steps")
        notes += [
            f"model={settings.model.kind} is set by hand, so trainer.{key} has no effect." for key in unused
        ]
    if any(isinstance(part, ControlledField) and part.control.nodes > 1 for part in task.model.modules()):
        return notes
    given = {
        "model.smoothness": settings.model.smoothness,
        "field.control": settings.field.control not in (None, "constant"),
    }
    cause = "the weights have one node, and so do not vary over time"
    return notes + [
        f"{key} has no effect: {cause}. Raise field.nodes." for key, value in given.items() if value
    ]


def _saved(settings: Settings, record: RunRecord) -> dict[str, Any]:
    """What last.ckpt holds. Nothing if the run is new, or was stopped before its first step."""
    path = record.folder / LAST
    if not path.exists() and settings.resume is not None:
        path = Path(settings.resume).expanduser() / LAST
    return read_checkpoint(path, trust=settings.trust or record.trusts_folder) if path.exists() else {}


def _choose_threads(settings: Settings, earlier: object) -> list[str]:
    """The order of a sum depends on the number of threads, so a resumed run keeps to its own if it can."""
    if settings.trainer.ranks > 1:
        share_machine(settings)
    if not isinstance(earlier, int) or earlier == (now := torch.get_num_threads()):
        return []
    if 0 < earlier < now:
        torch.set_num_threads(earlier)
        return []
    return [f"The run began on {earlier} threads and went on with {now}, which changes its rounding."]
