"""One job of a sweep, in whichever process its launcher puts it."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from relode.cli.commands import decisive, key_of, shortened
from relode.cli.composing import REFUSAL
from relode.cli.dispatch import dispatch
from relode.cli.explaining import MISTAKES, explained
from relode.cli.recording import RunRecord
from relode.cli.terminal import escape_unencodable, printable, show_notes
from relode.errors import InputError, RelodeError
from relode.folder import (
    METRICS,
    OVERRIDES,
    TRACEBACK,
    locked,
    read_overrides,
    read_plain,
    write_metrics,
    write_yaml,
)
from relode.memory import release_memory
from relode.storage import write_bytes
from relode.training.signals import Interrupted, Signals


@dataclass
class Job:
    """Returns the job's metrics, and raises only when it is interrupted.

    What it finds in its folder is from an earlier attempt: a finished job is kept, and any other goes on.
    """

    flags: list[str]  # of the command
    varied: list[str]  # the keys that tell the jobs apart
    launcher: str  # "basic", "joblib" or "submitit"
    threads: int | None  # this job's share of the cores
    parent: int  # the process of the sweep
    trusts_folders: bool = (
        False  # whether the sweep's folder was new, so that any checkpoint in it is its own
    )

    def __call__(self, config: DictConfig) -> dict[str, Any]:
        escape_unencodable()  # A launcher's process has streams of its own.
        runtime, began = HydraConfig.get(), time.perf_counter()
        overrides = [*self.flags, *runtime.overrides.task]
        swept = [
            override.partition("=") for override in overrides if override.partition("=")[0] in self.varied
        ]
        shown = [f"{key_of(key)}={shortened(value)}" for key, _, value in swept]
        record = RunRecord(
            folder=Path(runtime.runtime.output_dir),
            overrides=overrides,
            title=",".join(shown),
            trusts_folder=self.trusts_folders,
            signals=self._signals(),
        )
        title = printable(" ".join([f"Job {runtime.job.num}", *shown]))
        try:
            begun = read_overrides(record.folder)
            record.continues = begun is not None and decisive(begun) == decisive(overrides)
            earlier = read_plain(record.folder / METRICS, dict) if record.continues else None
            if earlier and earlier.get("status") == "finished":
                print(f"{title}: finished earlier", flush=True)
                return earlier
            self._run(config, record)
        except Interrupted as interruption:
            if self.launcher == "submitit" and interruption.number != signal.SIGINT:
                # Now that all is saved, submitit queues the job again.
                signal.raise_signal(interruption.number)
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and self.launcher == "submitit" and not record.metrics:
                raise  # submitit's own, at a pre-emption before the run began
            _note_failure(record, error)
            print(f"{title}: failed. {printable(record.metrics['error'])}", flush=True)
        else:
            print(f"{title}: finished in {time.perf_counter() - began:.1f} s", flush=True)
            show_notes(record.notes)
        return record.metrics

    def _run(self, config: DictConfig, record: RunRecord) -> None:
        if REFUSAL in config:
            raise InputError(config[REFUSAL])
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        if self.launcher == "joblib" and plain["trainer"]["enable_progress_bar"] is None:
            plain["trainer"]["enable_progress_bar"] = False
        if self.threads:
            _limit_threads(self.threads)
        release_memory()
        dispatch(plain, record)
        if not record.metrics:
            record.metrics["status"] = "finished"
            _write(record)

    def _signals(self) -> Signals:
        if self.launcher == "submitit":
            from submitit import JobEnvironment

            # Slurm sends SIGTERM ahead of a pre-emption, and submitit outlives it on purpose.
            return Signals((signal.SIGINT, getattr(signal, f"SIG{JobEnvironment.USR_SIG}")))
        signals = Signals()
        if os.getpid() != self.parent:
            # If a worker died between two jobs, joblib would kill the others before they had saved.
            for number in signals.numbers:
                signal.signal(number, signal.SIG_IGN)
            _end_with(self.parent)
        return signals


@cache
def _end_with(parent: int) -> None:
    """The workers of a sweep that was killed would run on, and hold their folders against its next attempt."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _limit_threads(count: int) -> None:
    """joblib sets the libraries' variables only where the user has not, and submitit never does."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        given = os.environ.get(name, "")
        os.environ[name] = str(min(count, int(given) if given.isdecimal() and int(given) else count))
    if torch := sys.modules.get("torch"):  # It reads them only as it is imported.
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _note_failure(record: RunRecord, error: BaseException) -> None:
    """A run that began has recorded its own failure. One with a bad setting has not."""
    has_begun = bool(record.metrics)
    record.metrics |= {"status": "failed", "error": explained(error)}
    with suppress(RelodeError):  # The sweep's count shows a job that could record nothing.
        if not has_begun:
            _write(record)
        if not isinstance(error, MISTAKES):
            write_bytes(record.folder / TRACEBACK, "".join(traceback.format_exception(error)).encode())


def _write(record: RunRecord) -> None:
    with locked(record.folder, record.continues):
        write_yaml(record.folder / OVERRIDES, record.overrides)
        write_metrics(record.folder, record.metrics)
