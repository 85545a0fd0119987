"""How far training has come: a bar in a terminal, and a plain line now and then in a file or a pipe."""

import threading
import time
from typing import TextIO

from tqdm import tqdm

from relode.optim.stages.stage_run import StageRun

SECONDS_BETWEEN_LINES = 10.0  # often enough to show life, and seldom enough for a log file
LEAST_DONE = 0.02  # of the work, before its pace says anything
LOCK = threading.RLock()


class Progress:
    def __init__(self, stream: TextIO, is_enabled: bool = True, delay: float = 1e-9) -> None:
        """The bar appears at the first `show` after `delay` seconds."""
        self.stream, self.has_lines = stream, is_enabled and not stream.isatty()
        self.began = time.perf_counter()
        self.next_line = self.began + SECONDS_BETWEEN_LINES
        # tqdm's own lock spans processes, and a worker that is stopped would leave it behind with a warning.
        tqdm.set_lock(LOCK)
        self.bar = tqdm(
            file=stream,
            disable=self.has_lines or not is_enabled,
            bar_format="{desc} {bar:24} {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
            total=1,
            miniters=0,
            delay=delay,
            leave=False,
        )

    def show_stage(self, run: StageRun) -> None:
        title = f"{run.stage.name} ({run.stage.optimizer})"
        self.show(title, run.outcome.steps, run.limit, f"loss {run.outcome.loss:.3e}", run.stage.done)

    def show(self, title: str, step: int, limit: int | None, scores: str, done: float | None = None) -> None:
        """`done` is the share of all the work, if the steps do not tell it."""
        if done is not None and done > LEAST_DONE:
            scores += f", up to about {(time.perf_counter() - self.began) * (1 - done) / done:.0f} s left"
        if not self.bar.disable:
            self.bar.desc, self.bar.postfix = title, scores
            self.bar.total, self.bar.n, self.bar.last_print_n = limit, step, step
            self.bar.update(0)
        elif self.has_lines and time.perf_counter() >= self.next_line:
            self.next_line = time.perf_counter() + SECONDS_BETWEEN_LINES
            most = f" of at most {limit}" if limit else ""
            print(f"{title}: step {step}{most}, {scores}".removesuffix(", "), file=self.stream, flush=True)

    def close(self) -> None:
        self.bar.close()
