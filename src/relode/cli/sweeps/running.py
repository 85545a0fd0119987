"""A sweep from its command to its count."""

import multiprocessing
import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig

from relode.cli.commands import command, decisive, quoted
from relode.cli.composing import MOST_JOBS, Composer, swept
from relode.cli.config.ranking import read_ranking
from relode.cli.internals import Callbacks
from relode.cli.recording import trust_for_checkpoints
from relode.cli.reporting.runs import find_runs
from relode.cli.reporting.summary import Summary
from relode.cli.reporting.text import show_summary
from relode.cli.sweeps.job import Job
from relode.cli.sweeps.plan import Plan
from relode.cli.terminal import show_notes
from relode.errors import InputError, RelodeError
from relode.folder import LOCK, SWEEP, locked, read_plain, write_yaml
from relode.training.signals import Interrupted, Signals

SECONDS_TO_SAVE = 30


def sweep(flags: Namespace) -> int:
    """Run the sweep that Hydra's parsed command line describes, and return the exit status."""
    version.setbase("1.3")
    setup_globals()
    composer = Composer(flags.config_dir)
    config = composer.master(flags.overrides)
    folder, options = Path(config.hydra.sweep.dir), config.hydra.sweeper
    is_search = "optuna" in options._target_
    overrides = decisive(swept(config))
    count = options.n_trials if is_search else composer.size(overrides)
    if not 0 <= count <= MOST_JOBS:
        raise InputError(f"A sweep takes at most {MOST_JOBS:,} jobs. Sweep over fewer values, or in parts.")
    if is_search:
        from relode.cli.sweeps.search import Search, check_search

        check_search(config, overrides)
    ranking = read_ranking(config.metric, config.metric_mode, config.columns)
    earlier = read_plain(folder / SWEEP, dict)
    if earlier is not None and decisive(map(str, earlier.get("overrides") or ())) != overrides:
        raise InputError(
            f"{folder} holds another sweep, and nothing is overwritten. Choose another hydra.sweep.dir."
        )
    plan, jobs = Plan(composer, is_search, earlier), [] if is_search else composer.grid(swept(config))
    if earlier is None:
        plan.decide(composer.corners(swept(config)) if is_search else jobs)
    jobs = plan.grid(jobs)
    job = _job(config, composer, overrides, min(count, options.n_jobs) if is_search else len(jobs))
    job.trusts_folders = earlier is None
    show_notes(
        composer.range_notes(overrides, is_search and "Grid" not in options.sampler._target_) + plan.notes()
    )
    again = [*composer.flags, "-m", *flags.overrides, f"hydra.sweep.dir={quoted(folder)}"]
    signals = Relay(folder) if job.launcher == "joblib" else Signals()
    with locked(folder, continues=earlier is not None):
        search = Search(config, folder, plan) if is_search else None
        record = {"overrides": overrides, "jobs": None if search else len(jobs), **ranking.model_dump()}
        write_yaml(
            folder / SWEEP, record | {"direction": search.direction if search else None} | plan.stored()
        )
        try:
            with signals.caught():
                _launch(config, composer, job, search or Grid(jobs))
        except Interrupted as interruption:
            left = [f"hydra.sweeper.n_trials={search.wanted - search.launched}"] if search else []
            print(Summary(folder, find_runs(folder)).count())
            submitted = "Submitted jobs may still be running. " * (job.launcher == "submitit")
            raise Interrupted(
                interruption.number, f"{submitted}Go on with: {command(again, left, trust_for_checkpoints())}"
            ) from None
        except Exception as error:
            if not isinstance(error, BrokenExecutor) and not type(error).__module__.startswith("submitit"):
                raise
            print(Summary(folder, find_runs(folder)).count())
            cause = " ".join(str(error).split()).partition(". ")[0][:300].rstrip(".:")
            raise RelodeError(
                f"The launcher lost a job: {cause}. Go on with: {command(again, trust_for_checkpoints())}"
            ) from None
    return _conclude(folder, is_search, metric=ranking.metric)


def _job(config: DictConfig, composer: Composer, overrides: list[str], at_once: int) -> Job:
    options = config.hydra.launcher
    launcher, threads = next((x for x in ("joblib", "submitit") if x in options._target_), "basic"), None
    if launcher == "joblib":
        from joblib import cpu_count, effective_n_jobs

        if not options.n_jobs:
            raise InputError("hydra.launcher.n_jobs must be a number of workers, or -1 for one on each core.")
        options.n_jobs = workers = max(min(effective_n_jobs(options.n_jobs), at_once), 1)
        threads = max(cpu_count() // workers, 1) if workers > 1 else None
    elif launcher == "submitit":
        if "Slurm" in options._target_ and not (shutil.which("sbatch") and shutil.which("srun")):
            raise InputError(
                "This machine has no Slurm (sbatch and srun). Sweep from the cluster's login node, or try "
                "the sweep here with hydra/launcher=submitit_local."
            )
        if options.tasks_per_node != 1 or options.nodes != 1:
            raise InputError("A job is one task on one node. For several ranks in it, set trainer.devices.")
        threads = options.cpus_per_task or 1
    varied = [override.partition("=")[0] for override in overrides if composer.varies(override)]
    return Job(composer.flags, varied, launcher, threads, os.getpid())


def _launch(config: DictConfig, composer: Composer, job: Job, jobs: Any) -> None:
    """`jobs` is a `Grid` or a `Search`."""
    callbacks, before = Callbacks(config), HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        callbacks.on_multirun_start(config=config, config_name="config")
        context = HydraContext(config_loader=composer, callbacks=callbacks)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=job, config=config
        )
        jobs.join(sweeper, composer.flags)
        with _safe_path():
            sweeper.sweep(list(config.hydra.overrides.task))
        callbacks.on_multirun_end(config=config, config_name="config")
    finally:
        HydraConfig.instance().cfg = before


@contextmanager
def _safe_path() -> Iterator[None]:
    """A launcher starts its processes by `python -m`, which would put the working folder on their path."""
    is_set = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        if not is_set:
            del os.environ["PYTHONSAFEPATH"]


def _conclude(folder: Path, is_search: bool, metric: str | None) -> int:
    summary = Summary(folder, find_runs(folder))
    show_summary(summary)
    print(f"For figures and CSV files: {command(['action=report', f'run={quoted(folder)}'])}", flush=True)
    if metric and summary.finished and metric not in summary.numbers:
        raise InputError(f"{summary.missing(metric)} The runs are kept: name the metric to action=report.")
    # To a search a failed job is only a bad trial.
    if summary.finished if is_search else len(summary.finished) == summary.planned:
        return 0
    print(f"Error: {summary.count()} The causes are in each job's metrics.json.", file=sys.stderr)
    return 1


class Grid:
    """Stands between the sweeper and its launcher, which gets the planned `jobs` in place of the sweeper's."""

    def __init__(self, jobs: list[list[str]]) -> None:
        self.jobs = jobs
        self.launcher: Any = None

    def join(self, sweeper: Any, flags: list[str]) -> None:
        self.launcher, sweeper.launcher = sweeper.launcher, self

    def launch(self, overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        batch = self.jobs[initial_job_idx : initial_job_idx + len(overrides)]
        return self.launcher.launch(batch, initial_job_idx=initial_job_idx) if batch else []


class Relay(Signals):
    """Lets joblib's workers save before the interruption reaches joblib, which kills them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def receive(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received, end = number, time.monotonic() + SECONDS_TO_SAVE
            for worker in multiprocessing.active_children():
                worker.terminate()
            for lock in self.folder.glob(f"*/**/{LOCK}"):
                with suppress(Timeout), FileLock(lock, timeout=max(end - time.monotonic(), 0)):
                    pass
        raise Interrupted(number)
