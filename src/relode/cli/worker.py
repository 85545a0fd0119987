"""A rank other than its machine's first, started as `python -m relode.cli.worker RANK FOLDER`. See ranks.py."""

import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path


def work(rank: int, scratch: Path) -> None:
    # A cluster signals every process of a job, and rank 0 needs the others until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_rank_zero, daemon=True).start()
    answer, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)

    import torch

    job = pickle.loads((scratch / "job").read_bytes())
    torch.set_default_dtype(job.dtype)
    torch.set_num_threads(job.threads)
    own = replace(job.first, local=rank - job.first.index)
    if job.settings.trainer.accelerator not in (None, "cpu") and torch.cuda.is_available():
        torch.cuda.set_device(own.local)
    job.work(job.settings, own, partial(print, file=answer, flush=True), *job.arguments)


def _end_with_rank_zero() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    try:
        work(int(sys.argv[1]), Path(sys.argv[2]))
    except BaseException:
        # At once, so that rank 0 finds the cause as soon as the connection breaks.
        traceback.print_exc()
        os._exit(1)
    _end_with_rank_zero()
