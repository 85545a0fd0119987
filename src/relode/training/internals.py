"""What training needs of Lightning's loops, which are private. tests/test_internals.py says when one has moved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning import Trainer


class Counters(NamedTuple):
    """Of what training has finished."""

    epochs: int
    batches: int
    stepped_batches: int  # the loggers' axis
    steps: int  # of all optimisers: the `global_step`


def counters(trainer: Trainer) -> Counters:
    loop = trainer.fit_loop.epoch_loop
    return Counters(
        epochs=trainer.current_epoch,
        batches=loop.batch_progress.total.completed,
        stepped_batches=loop.on_save_checkpoint()["_batches_that_stepped"],
        steps=trainer.global_step,
    )


def set_counters(trainer: Trainer, counts: Counters) -> None:
    """Before an epoch. Unlike after Lightning's own restoring, all hooks of that epoch then run."""
    epochs, loop = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    _set(epochs.total, counts.epochs)
    _set(epochs.current, counts.epochs)
    _set(loop.batch_progress.total, counts.batches)
    _set(loop.automatic_optimization.optim_progress.optimizer.step.total, counts.steps)
    _set(loop.manual_optimization.optim_step_progress.total, counts.steps)
    loop.on_load_checkpoint({"_batches_that_stepped": counts.stepped_batches})


def set_place(trainer: Trainer, epoch: int, step: int, steps_in_epoch: int, accumulate: int) -> None:
    """Before a fit: go on as after `step` steps, each of `accumulate` batches, the last few of them in this epoch.

    The loader must leave out those few itself.
    """
    loop = trainer.fit_loop.epoch_loop
    set_counters(trainer, Counters(epochs=epoch, batches=step * accumulate, stepped_batches=step, steps=step))
    _set(loop.batch_progress.current, steps_in_epoch * accumulate)
    if steps_in_epoch:
        loop.restarting = True


def batches_in_epoch(trainer: Trainer) -> int:
    """That the present epoch, or the one that has just ended, has finished."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def before_each_fetch(trainer: Trainer, hook: Callable[[], None]) -> None:
    """Lightning has no hook between one training batch, with its validation, and the loading of the next."""
    loop: Any = trainer.fit_loop.epoch_loop
    advance = loop.advance

    def hooked(fetcher: Any) -> None:
        hook()
        advance(fetcher)

    loop.advance = hooked


def skip_batches(trainer: Trainer, count: int) -> None:
    """Before an epoch's first fetch: load that many batches, and go on as if they had been trained on."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    for _ in range(count):
        next(fetcher, None)
    _set(trainer.fit_loop.epoch_loop.batch_progress.current, count)


def checkpoint_of(trainer: Trainer, weights_only: bool) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def set_min_steps(trainer: Trainer, steps: int | None) -> None:
    trainer.fit_loop.epoch_loop.min_steps = steps


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def training_batches(trainer: Trainer) -> float:
    """Of an epoch, even before the optimisers are made. Infinite if the loader does not tell."""
    trainer.fit_loop.setup_data()
    return trainer.num_training_batches


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def set_root_folder(trainer: Trainer, folder: Path) -> None:
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def _set(tracker: Any, count: int) -> None:
    tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))
