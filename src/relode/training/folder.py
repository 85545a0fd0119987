"""A run's folder: claiming it, and the text files in it. Nothing here loads PyTorch."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from relode.errors import InputError
from relode.storage import write_bytes

CONFIG, METRICS, MODEL, LAST, LOCK = "config.yaml", "metrics.json", "model.ckpt", "last.ckpt", ".lock"


@contextmanager
def claimed(folder: Path, resuming: bool = False) -> Iterator[None]:
    """Hold the folder for one run. Only the run's own continuation may find results in it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_empty(folder, resuming)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another hydra.run.dir."
        ) from None
    try:
        _check_empty(folder, resuming)
        for leftover in folder.rglob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def _check_empty(folder: Path, resuming: bool) -> None:
    if not resuming and any(not name.startswith(".") for name in os.listdir(folder)):  # noqa: PTH208
        remedy = f", or go on with resume={folder}" if (folder / CONFIG).exists() else ""
        raise InputError(
            f"{folder} is not empty, and a run overwrites nothing. Choose another hydra.run.dir{remedy}."
        )


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_bytes(folder / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError:
        raise InputError(f"{folder} is not a run's folder: it has no readable {CONFIG}.") from None
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{path} is damaged: it holds no plain config.")
    return config


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so these are written as text."""
    values = {
        key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()
    }
    write_bytes(folder / METRICS, (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode())
