"""A run's folder: locking it, and the text files in it. Nothing here loads PyTorch."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from relode.errors import InputError, RelodeError
from relode.storage import write_bytes

CONFIG, RESOLVED, OVERRIDES = "config.yaml", "resolved.yaml", "overrides.yaml"
METRICS, CURVES, TRACEBACK, EQUATIONS = "metrics.json", "curves.json", "traceback.txt", "equations.ode"
MODEL, LAST, SWEEP, LOCK = "model.ckpt", "last.ckpt", "sweep.yaml", ".lock"
# All that a run or a sweep writes into its folder.
RUN_FILES = (
    *(CONFIG, RESOLVED, OVERRIDES, METRICS, CURVES, TRACEBACK, EQUATIONS, MODEL, LAST, LOCK),
    *("split.csv", "parameters.csv", "correlations.csv", "taylor.csv"),
    *("error_by_depth.csv", "trained_by_start.csv"),
    *(SWEEP, "multirun.yaml", "study.db", "optimization_results.yaml"),
)
FINISHED_COPY = "before_resuming"
RUN_FOLDERS = ("figures", "tables", "tensorboard", "csv", "checkpoints", FINISHED_COPY)
LARGEST_TEXT = 2**22  # bytes, hundreds of times what a config or the metrics take


@contextmanager
def locked(folder: Path, continues: bool = False) -> Iterator[None]:
    """Hold the folder for one run. Only the run's own continuation may find results in it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_empty(folder, continues)
        check_self_contained(folder)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    except NotImplementedError:
        raise InputError(f"The file system of {folder} has no file locks. Choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        _check_empty(folder, continues)
        for leftover in (*folder.glob(".*.partial"), *folder.glob("figures/.*.partial")):
            leftover.unlink()
        yield
    finally:
        lock.release()


def _check_empty(folder: Path, continues: bool) -> None:
    # The overrides are written first, and are all that is left of a run that was killed as it began.
    names = {path.name for path in folder.iterdir() if path.name[0] != "."} - {OVERRIDES}
    if names and not continues and not _failed_before_training(folder, names):
        remedy = f", or go on with resume={folder}" if (folder / CONFIG).exists() else ""
        raise InputError(
            f"{folder} is not empty, and a run overwrites nothing. Choose another hydra.run.dir{remedy}."
        )


def _failed_before_training(folder: Path, names: set[str]) -> bool:
    """Such a run holds no results, so the mended command may have its folder."""
    with suppress(InputError):
        metrics = read_plain(folder / METRICS, dict) or {}
        took_no_step = metrics.get("steps") == 0 or names == {CONFIG, METRICS}
        return metrics.get("status") == "failed" and took_no_step and not names & {MODEL, LAST}
    return False


def check_self_contained(folder: Path) -> None:
    """Writing or removing through a link would reach files elsewhere. A link to a file is only ever replaced."""
    root = folder.resolve()
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in [*folders, *({LOCK} & set(files))]):
            if not path.resolve().is_relative_to(root):
                raise InputError(
                    f"{path} is a link that leads out of {folder}. Remove it, or copy its content in."
                )


def is_a_runs_file(path: Path) -> bool:
    """Whether that name belongs to a run or a sweep, whichever, and whether or not it has been written yet."""
    for place in (path.parent.resolve() / path.name, path.resolve()):
        for folder in place.parents:
            name = place.relative_to(folder).parts[0].lower()
            if name in (*RUN_FILES, *RUN_FOLDERS) and holds_a_run(folder):
                return True
    return False


def holds_a_run(folder: Path) -> bool:
    has_settings = (folder / CONFIG).exists() or (folder / OVERRIDES).exists()
    return (folder / SWEEP).exists() or (has_settings and (folder / METRICS).exists())


def check_not_a_runs_file(output: Path) -> None:
    if is_a_runs_file(output) or (output.suffix == ".ckpt" and output.exists()):
        raise InputError(f"output={output} would write over a run's own file. Choose another path.")


def write_yaml(path: Path, content: dict[str, Any] | list[str]) -> None:
    # Through JSON, so that no two entries are one object, for which YAML would write an alias.
    plain = json.loads(json.dumps(content))
    write_bytes(path, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True).encode())


def read_plain(path: Path, kind: type, largest: int = LARGEST_TEXT) -> Any:
    """The dict or list in a YAML or JSON file, which may be a stranger's. None if there is no such file."""
    if not path.is_file():
        return None
    content = None
    if path.stat().st_size <= largest:
        text = path.read_bytes()
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            if path.suffix == ".json":
                content = json.loads(text)
            # A few lines of aliases can stand for gigabytes.
            elif not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
                content = yaml.safe_load(text)
    if not isinstance(content, kind):
        raise InputError(f"{path} is damaged: it is not as relode wrote it. Copy it again.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if (config := read_plain(folder / CONFIG, dict)) is not None:
        return config
    if (folder / SWEEP).exists():
        raise InputError(
            f"{folder} holds a sweep. Name one of its jobs, or go on with all of them by repeating the "
            f"sweep's command with hydra.sweep.dir={folder}."
        )
    raise InputError(
        f"{folder} is not a run's folder: it has no {CONFIG}. Name another, or start the run anew."
    )


def read_overrides(folder: Path) -> list[str] | None:
    overrides = read_plain(folder / OVERRIDES, list)
    return None if overrides is None else [str(override) for override in overrides]


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so these are written as text."""
    values = {
        key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()
    }
    text = json.dumps(values, indent=2, ensure_ascii=False) + "\n"
    write_bytes(folder / METRICS, text.encode(errors="replace"))


def check_finite(metrics: dict[str, Any], subject: str) -> None:
    for key, value in metrics.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise RelodeError(f"{subject} its {key} is {value}. Check the data's range.")
