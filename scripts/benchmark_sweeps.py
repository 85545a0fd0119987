"""Kill runs, fail jobs and time workers, all through the real command, and print Markdown tables.

Takes about twelve minutes on two idle cores. Name parts to run only those: kills, failures, workers.
RELODE_KILLS=5 kills fewer runs, and RELODE_STEPS=200 shortens the timed jobs.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from harness import SCRATCH, run_parts, show

KILLS = int(os.environ.get("RELODE_KILLS", 20))
STEPS = int(os.environ.get("RELODE_STEPS", 12_000))
# Each trains for long enough to save several times.
COURSES = {
    "Gauss-Newton, 3 levels": "optimizer=gauss_newton model.levels=3 trainer.max_steps=900",
    "L-BFGS": "data=peaks data.points=1000 optimizer=lbfgs trainer.max_steps=1500",
    "Adam": "data=cubic optimizer=adam trainer.max_steps=4000",
    "SGD in minibatches": "optimizer=sgd data.batch_size=100 trainer.max_steps=3000",
    "shooting, 3 members": "data=series data.path=cycle.csv data.time=t data.outputs=[x,y] model.ensemble=3",
}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def relode(
    arguments: str, limit: float | None = None, env: dict | None = ONE_THREAD
) -> tuple[int, str, float]:
    """The exit status, the output and the seconds taken. After `limit` seconds the command gets SIGKILL."""
    command, began = [sys.executable, "-m", "relode", *arguments.split()], time.perf_counter()
    try:
        done = subprocess.run(command, cwd=SCRATCH, env=env, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return -9, "", time.perf_counter() - began
    return done.returncode, done.stdout + done.stderr, time.perf_counter() - began


def seconds_of(arguments: str, env: dict | None = ONE_THREAD) -> float:
    status, output, seconds = relode(arguments, env=env)
    if status:
        sys.exit(f"relode {arguments} failed:\n{output}")
    return seconds


def result(folder: Path) -> tuple[dict, list[bytes]]:
    """Every metric but the times, and every bit of the model."""
    metrics = json.loads((folder / "metrics.json").read_text())
    state = torch.load(folder / "model.ckpt", weights_only=True)["state"]
    return {k: x for k, x in metrics.items() if "seconds" not in k}, [
        x.numpy().tobytes() for x in state.values()
    ]


def _killed(arguments: str, longest: float, rng: random.Random) -> Path:
    """A run's folder after SIGKILL at a moment drawn from its whole life."""
    while True:
        folder = SCRATCH / f"killed{rng.getrandbits(48)}"
        if relode(f"{arguments} hydra.run.dir={folder}", rng.uniform(0, longest))[0] == -9:
            return folder


def kills() -> None:
    t, rng, rows = np.arange(300) / 5, random.Random(0), []
    angle, noise = t + 0.4 * np.sin(t), np.random.default_rng(0).normal(0, 0.02, (300, 2))
    values = np.c_[t, np.c_[np.cos(angle), np.sin(angle)] + noise]
    np.savetxt(SCRATCH / "cycle.csv", values, delimiter=",", header="t,x,y", comments="")
    for index, (name, arguments) in enumerate(list(COURSES.items())[:KILLS]):
        whole, counts = SCRATCH / f"whole{index}", Counter()
        longest = seconds_of(f"{arguments} hydra.run.dir={whole}")
        for _ in range(index, KILLS, len(COURSES)):
            folder = _killed(arguments, longest, rng)
            saved = sum((folder / file).exists() for file in ("last.ckpt", "model.ckpt"))
            counts[saved] += 1
            has_begun = (folder / "config.yaml").exists()
            seconds_of(f"resume={folder}" if has_begun else f"{arguments} hydra.run.dir={folder}")
            counts["same"] += result(folder) == result(whole)
        rows.append([name, counts[0], counts[1], counts[2], counts["same"]])
    rows.append(["all", *np.sum([row[1:] for row in rows], axis=0)])
    headers = [
        "training",
        "killed before the first step",
        "in training",
        "after it",
        "resumed to the same bits",
    ]
    show(
        f"SIGKILL at {KILLS} random moments (target: all {KILLS} end as the uninterrupted run)", headers, rows
    )


def failures() -> None:
    """A huge learning rate diverges; there is one for each of the two seeds."""
    grid, rows = "data=cubic optimizer=adam optimizer.lr=0.001,0.003,1e9,0.01,0.03,0.1 seed=0,1", []
    for launcher in ("basic", "joblib"):
        folder = SCRATCH / launcher
        where = f"hydra/launcher={launcher} hydra.sweep.dir={folder}"
        status, output, _ = relode(f"-m {grid} trainer.max_steps=100 {where}")
        jobs = [json.loads(path.read_text()) for path in folder.glob("*/metrics.json")]
        finished = sum(job["status"] == "finished" for job in jobs)
        failed = sum(job["status"] == "failed" and "diverged" in job["error"] for job in jobs)
        count = next((line for line in output.splitlines() if line.startswith("12 runs")), "none")
        rows.append([launcher, finished, failed, count, status])
    title = "12 jobs, of which two diverge (target: 10 finished, 2 failed with their cause, a non-zero exit)"
    show(title, ["launcher", "finished", "failed with a cause", "printed count", "exit status"], rows)


def workers() -> None:
    job = "optimizer=adam solver.steps=16"
    seconds_of(f"{job} trainer.max_steps=1")  # compiles the kernels
    grid = f"-m {job} trainer.max_steps={STEPS} seed=0,1,2,3 hydra/launcher=joblib hydra.launcher.n_jobs"
    plain = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    two = seconds_of(f"{grid}=2", plain)
    ones = {
        "one thread": seconds_of(f"{grid}=1"),
        f"{os.cpu_count()} threads": seconds_of(f"{grid}=1", plain),
    }
    rows = [
        [f"one worker, {name}", f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"] for name, one in ones.items()
    ]
    title = f"Four jobs of {STEPS:,} Adam steps on the circle, imports included (target: two workers 1.6× as fast)"
    show(title, ["against", "its seconds", "two workers' seconds", "speed-up"], rows)


if __name__ == "__main__":
    run_parts(kills, failures, workers)
