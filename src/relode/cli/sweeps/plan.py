"""Makes a sweep's jobs differ in what was swept, and in nothing else.

A key goes to those jobs that have a use for it, and `optimizer=auto` becomes one optimiser for all jobs of a task.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from relode.cli.commands import key_of
from relode.cli.composing import Composer
from relode.cli.config.pairs import MODULES
from relode.cli.config.reading import read_settings
from relode.cli.config.settings import Settings
from relode.cli.own_model import lightning_hooks, settled
from relode.cli.process import own_torch_state
from relode.cli.reporting.tasks import task_of
from relode.errors import InputError, UnusedSettingError, enumerated
from relode.optim.options import DEFAULT_OPTIMIZERS, most_general


@dataclass
class Preview:
    """A job before it runs: its `settings` unless it has a mistake, and why each `unused` key was left out."""

    settings: Settings | None = None
    unused: dict[str, str] = field(default_factory=dict)


class Plan:
    """`optional` are the keys that only some jobs use, and `optimizers` holds the one of each task.

    Both are kept in the sweep's folder, so that it goes on as it began. A search has one task.
    """

    def __init__(self, composer: Composer, is_search: bool, stored: dict[str, Any] | None = None) -> None:
        self.composer, self.is_search = composer, is_search
        self.optional: list[str] = list((stored or {}).get("optional", ()))
        self.optimizers: dict[str, str] = dict((stored or {}).get("optimizers", ()))
        self._previews: dict[tuple[str, ...], Preview] = {}

    def stored(self) -> dict[str, Any]:
        return {"optional": self.optional, "optimizers": self.optimizers}

    def decide(self, jobs: Iterable[Sequence[str]]) -> None:
        distinct = list(dict.fromkeys(map(_without_seed, jobs)))
        if len(distinct) == 1:  # Nothing but the seed varies, so only a key that no job has is of interest.
            self._refuse_unused(distinct[0])
            return
        previews = [self._preview(job) for job in distinct]
        for key, reason in {
            key: x for preview in reversed(previews) for key, x in preview.unused.items()
        }.items():
            if all(key in preview.unused for preview in previews):
                raise InputError(reason)
            self.optional.append(key)
        tasks: dict[str, list[Settings]] = {}
        for job, preview in zip(distinct, previews, strict=True):
            if preview.settings and _leaves_the_optimizer_open(job, preview.settings):
                tasks.setdefault(self._task(preview.settings), []).append(preview.settings)
        for task, each in tasks.items():
            if len(each) > 1 and (optimizer := _shared_optimizer(each)):
                self.optimizers[task] = optimizer

    def job(self, overrides: Sequence[str]) -> list[str]:
        """The overrides with which a job of the sweeper's really runs."""
        if not self.optional and not self.optimizers:
            return list(overrides)
        preview = self._preview(_without_seed(overrides))
        left_out = set(preview.unused).intersection(self.optional)
        kept = [override for override in overrides if key_of(override) not in left_out]
        if not preview.settings or not _leaves_the_optimizer_open(kept, preview.settings):
            return kept
        if not (optimizer := self.optimizers.get(self._task(preview.settings))):
            return kept
        return [*(override for override in kept if key_of(override) != "optimizer"), f"optimizer={optimizer}"]

    def grid(self, jobs: Iterable[Sequence[str]]) -> list[list[str]]:
        """Jobs that the plan has made the same are one. A value that was typed twice is a repetition."""
        planned: list[list[str]] = []
        first_typed: dict[frozenset[str], list[str]] = {}
        for overrides in jobs:
            job = self.job(overrides)
            if first_typed.setdefault(frozenset(job), list(overrides)) == list(overrides):
                planned.append(job)
        return planned

    def notes(self) -> list[str]:
        notes = []
        if self.optional:
            notes.append(f"Only the jobs that have a use for it get {enumerated(self.optional)}.")
        if chosen := list(dict.fromkeys(self.optimizers.values())):
            jobs = "All jobs of a task" if len(self.optimizers) > 1 else "The jobs"
            notes.append(
                f"{jobs} train with one optimiser that each can use: optimizer={' or '.join(chosen)}."
            )
        return notes

    def _task(self, settings: Settings) -> str:
        task = {} if self.is_search else task_of(settings.stored())
        return " ".join(f"{key}={value}" for key, value in task.items())

    def _refuse_unused(self, overrides: Sequence[str]) -> None:
        try:
            self.composer.job_config(list(overrides))
        except UnusedSettingError:
            raise
        except Exception:  # Each job says so itself.
            return

    def _preview(self, overrides: tuple[str, ...]) -> Preview:
        if overrides not in self._previews:
            self._previews[overrides] = preview = Preview()
            with suppress(Exception, SystemExit):  # The job itself will fail with that, and keep the cause.
                preview.settings = self._settings(list(overrides), preview.unused)
        return self._previews[overrides]

    def _settings(self, overrides: list[str], unused: dict[str, str]) -> Settings:
        keys = [key_of(override) for override in overrides]
        try:
            return settled(read_settings(self.composer.job_config(overrides)), keys)
        except UnusedSettingError as error:
            named = [key for key in keys if key == error.key or key.startswith(f"{error.key}.")]
            if not named:
                raise
            unused |= dict.fromkeys(named, str(error))
        return self._settings([override for override in overrides if key_of(override) not in named], unused)


def _without_seed(overrides: Sequence[str]) -> tuple[str, ...]:
    return tuple(override for override in overrides if key_of(override) != "seed")


def _leaves_the_optimizer_open(overrides: Sequence[str], settings: Settings) -> bool:
    typed = [override for override in overrides if key_of(override) == "optimizer"]
    is_trained = settings.action == "train" and not settings.resume
    if not is_trained or settings.optimizer.kind != "auto" or typed not in ([], ["optimizer=auto"]):
        return False
    if settings.model.kind == "plan":
        return False
    hooks = lightning_hooks(settings) if settings.model.custom else set()
    return not hooks >= {"training_step", "configure_optimizers"}


def _shared_optimizer(jobs: list[Settings]) -> str | None:
    chosen: list[str] = []
    for settings in jobs:
        with suppress(Exception, SystemExit):  # as in a preview
            chosen += filter(None, [_default_optimizer(settings)])
        if DEFAULT_OPTIMIZERS[-1] in chosen:
            break
    return most_general(chosen) if chosen else None


def _default_optimizer(settings: Settings) -> str | None:
    """It depends on the sizes of the data and the model, so the task is built, on the CPU of this machine."""
    if settings.model.kind in ("custom", *MODULES) or settings.optimizer.lr:
        return "adam"
    from relode.cli.tasks import make_task

    on_the_cpu = settings.model_copy(
        update={"trainer": settings.trainer.model_copy(update={"accelerator": "cpu"})}
    )
    with own_torch_state(settings), closing(make_task(on_the_cpu)) as task:
        return task.optimizer()
