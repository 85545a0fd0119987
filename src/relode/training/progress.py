"""How far training has come: a bar in a terminal, and a plain line now and then in a file or a pipe."""

import sys
import threading
import time

from tqdm import tqdm

from relode.training.descent import Descent

SECONDS_BETWEEN_LINES = 10.0
LOCK = threading.RLock()


class Progress:
    def __init__(self, is_enabled: bool) -> None:
        self.has_lines = is_enabled and not sys.stdout.isatty()
        self.next_line = time.perf_counter() + SECONDS_BETWEEN_LINES
        # tqdm's own lock spans processes, and a worker that is stopped would leave it behind with a warning.
        tqdm.set_lock(LOCK)
        self.bar = tqdm(
            file=sys.stdout,
            disable=self.has_lines or not is_enabled,
            bar_format="{desc} {bar:24} {n}/{total} [{elapsed}{postfix}]",
            total=1,
            miniters=0,
            delay=1e-9,
            leave=False,
        )

    def show(self, descent: Descent) -> None:
        outcome = descent.outcome
        title, loss = f"{descent.stage.name} ({descent.stage.optimizer})", f"loss {outcome.loss:.3e}"
        if not self.bar.disable:
            self.bar.desc, self.bar.postfix = title, loss
            self.bar.total, self.bar.n, self.bar.last_print_n = descent.limit, outcome.steps, outcome.steps
            self.bar.update(0)
        elif self.has_lines and time.perf_counter() >= self.next_line:
            self.next_line = time.perf_counter() + SECONDS_BETWEEN_LINES
            print(f"{title}: step {outcome.steps} of at most {descent.limit}, {loss}", flush=True)

    def close(self) -> None:
        self.bar.close()
