"""What a run has logged: the last value of every key, the curves for reports, and the settings for HParams."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from relode.errors import RelodeError
from relode.folder import CURVES, RESOLVED, write_yaml
from relode.keys import flattened
from relode.memory import PeakMemory
from relode.storage import write_bytes
from relode.training.loggers import TensorBoardLogger

MOST_POINTS = 1000  # of a curve, which is more than a figure shows. A longer one loses every other point.
AXES = ("step", "epoch")
# These are axes, or describe one step and not the run.
NO_RESULTS = (
    *(*AXES, "step/stage", "step/gradient_error"),
    *("step/forward_evaluations", "step/backward_evaluations"),
)


class Spent(NamedTuple):
    """By training so far. The `steps` are given where the loggers' axis may count something else."""

    seconds: float
    evaluations: int
    steps: int | None = None


class Logbook(Callback):
    """Listens to the first of the `loggers`. `saved` is an earlier `state()`.

    `settings` gives the config with the values in use. They go to the loggers after the first step, when the
    backend is known, if `logs_settings`. On a rank other than 0 there is no `folder`.
    """

    def __init__(
        self,
        *,
        folder: Path | None,
        loggers: list[Logger],
        settings: Callable[[], dict[str, Any]],
        spent: Callable[[], Spent],
        logs_settings: bool,
        saved: dict[str, Any] | None,
    ) -> None:
        self.folder, self.loggers, self.settings, self.spent = folder, loggers, settings, spent
        self.logs_settings, self.is_training = logs_settings, False
        self.published: dict[str, Any] | None = None
        saved = saved or {"latest": {}, "curves": {}, "peaks": {}}
        self.latest: dict[str, float] = dict(saved["latest"])
        self.curves: dict[str, list[list[float]]] = {key: x.tolist() for key, x in saved["curves"].items()}
        self.peaks: dict[str, float] = dict(saved["peaks"])  # of memory, by the key of the metric
        self._memory: PeakMemory | None = None
        self._is_testing, self._test_keys = False, dict[str, str]()
        self._own_keys: Collection[str] = ()
        for logger in loggers:
            self._listen(logger, keeps=logger is loggers[0])

    def state(self) -> dict[str, Any]:
        self._read_peaks()
        curves = {key: torch.tensor(points, dtype=torch.float64) for key, points in self.curves.items()}
        return {"latest": dict(self.latest), "curves": curves, "peaks": dict(self.peaks)}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.is_training, self._memory = True, PeakMemory()
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.peaks.setdefault("peak_gpu_memory_mb", 0.0)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.published is None:
            self._publish()

    def end_training(self, trainer: Trainer) -> None:
        self.collect(trainer)
        self._read_peaks()
        self.is_training, self._memory = False, None

    def collect(self, trainer: Trainer) -> None:
        """Loggers get only some steps, and not what is logged for callbacks alone."""
        self.latest |= _numbers(self._named(trainer.callback_metrics))

    @contextmanager
    def testing(self, own_keys: Collection[str] = ()) -> Iterator[None]:
        """What is logged meanwhile is named `as_tested`, for the loggers too, except for relode's `own_keys`."""
        self._is_testing, self._own_keys = True, own_keys
        try:
            yield
        finally:
            self._is_testing = False

    def as_tested(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """With `test/` before each key that does not say so itself, or that has been logged before the test.

        So no test score takes the place of a validation score, or ranks runs under another name.
        """
        names = self._test_keys
        new = [key for key in metrics if key not in (*names, *AXES, *self._own_keys)]
        for key in sorted(new, key=_names_the_test, reverse=True):
            name = key
            while not _names_the_test(name) or name in self.latest or name in names.values():
                name = f"test/{name}"
            names[key] = name
        return {names.get(key, key): value for key, value in metrics.items()}

    def add_results(self, metrics: dict[str, Any], left_out: Collection[str] = ()) -> list[str]:
        """Put the last value of each key into the `metrics`, and return notes on those whose keys were taken."""
        notes = []
        for key, value in self.latest.items():
            if key in NO_RESULTS or key in left_out:
                continue
            if key in metrics or key == "error":
                notes.append(f"relode has a metric '{key}' of its own, so the logged one is 'logged/{key}'.")
                key = f"logged/{key}"
            metrics[key] = value
        return notes

    @contextmanager
    def kept(self) -> Iterator[None]:
        """It is closed however the block ends. The block's own error is the one to report."""
        try:
            yield
        except BaseException:
            with suppress(RelodeError):
                self.close()
            raise
        self.close()

    def close(self) -> None:
        """Write the curves, and the settings as they turned out."""
        if self.folder is None:
            return
        self._publish()
        for logger in self.loggers:
            logger.save()
            if isinstance(logger, TensorBoardLogger):
                logger.events.flush()
        if self.curves:
            columns = {key: _columns(points) for key, points in self.curves.items()}
            write_bytes(self.folder / CURVES, json.dumps(columns).encode())

    def _named(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.as_tested(metrics) if self._is_testing else metrics

    def _listen(self, logger: Logger, keeps: bool) -> None:
        """This also hears what a module gives to `self.logger` itself."""
        log_metrics = logger.log_metrics

        def heard(metrics: Mapping[str, Any], step: int | None = None, **more: Any) -> None:
            metrics = self._named(metrics)
            log_metrics(metrics, step, **more)  # type: ignore[arg-type]
            if not keeps:
                return
            self.latest |= (numbers := _numbers(metrics))
            if self.is_training and step is not None:
                self._extend_curves(numbers, step)

        logger.log_metrics = heard  # type: ignore[method-assign]

    def _extend_curves(self, numbers: dict[str, float], step: int) -> None:
        seconds, evaluations, steps = self.spent()
        step = step if steps is None else max(steps - 1, 0)  # Lightning numbers the steps from 0.
        for key in (key for key in numbers if key not in AXES):
            points = self.curves.setdefault(key, [])
            if len(points) >= MOST_POINTS:
                del points[1::2]
            points.append([step, seconds, evaluations, numbers[key]])

    def _publish(self) -> None:
        """Settings that training chose, such as a table's decay, come too late for all loggers but ours."""
        if self.folder is None or (settings := self.settings()) == self.published:
            return
        write_yaml(self.folder / RESOLVED, settings)
        for logger in self.loggers if self.logs_settings else []:
            if self.published is None or isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(flattened(settings))
        self.published = settings

    def _read_peaks(self) -> None:
        if self._memory is None:
            return
        found = {"peak_memory_mb": self._memory.megabytes()}
        if "peak_gpu_memory_mb" in self.peaks:
            found["peak_gpu_memory_mb"] = torch.cuda.max_memory_allocated() / 1e6
        self.peaks |= {key: max(x, self.peaks.get(key, 0.0)) for key, x in found.items() if x is not None}


def _names_the_test(key: str) -> bool:
    """Unlike "latest"."""
    return re.search("(?<![a-z])test", key) is not None


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Without the text, tables and pictures that some loggers take."""
    values = {key: x.item() if getattr(x, "shape", None) in ((), (1,)) else x for key, x in metrics.items()}
    return {str(key): float(x) for key, x in values.items() if isinstance(x, int | float)}


def _columns(points: list[list[float]]) -> dict[str, list[float | None]]:
    """JSON has no NaN."""
    steps, seconds, evaluations, values = zip(*points, strict=True)
    return {
        "steps": [int(step) for step in steps],
        "seconds": [round(second, 6) for second in seconds],
        "evaluations": [int(count) for count in evaluations],
        "values": [value if math.isfinite(value) else None for value in values],
    }
