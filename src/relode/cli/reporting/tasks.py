"""Which runs have one task, so that their scores compare: the same data, and the same thing to predict."""

from typing import Any

from relode.cli.reporting.runs import Run, as_text

# The data's keys that say what is fitted. The others, such as the inputs or the number of points, say how.
TASK_KEYS = (
    "path",
    "sheet",
    "task",
    "target",
    "outputs",
    "where",
    "long",
    "function",
    "coefficients",
    "interval",
    "end",
    "fitted",
)
# These models approximate a function of their own, which the listed keys shape.
OWN_TARGETS = {"takagi": ("denominator",), "self_similar": ("source", "weights", "maps")}


def by_task(runs: list[Run]) -> dict[str, list[Run]]:
    """The runs under the settings that tell their tasks apart. It is empty if they all have one task."""
    # A job that failed before it stored a config goes with the others of its command's task.
    known = {str(_commanded(run)): task for run in runs if (task := _stored(run))}
    tasks = [_stored(run) or known.get(str(_commanded(run))) or _commanded(run) for run in runs]
    keys = dict.fromkeys(key for task in tasks for key in task)
    varied = [key for key in keys if len({task.get(key) for task in tasks}) > 1]
    found: dict[str, list[Run]] = {}
    for run, task in zip(runs, tasks, strict=True):
        name = " ".join(f"{key}={task[key]}" for key in keys if key in task and key in ("data", *varied))
        found.setdefault(name or "the defaults", []).append(run)
    return found if len(found) > 1 else {}


def _commanded(run: Run) -> dict[str, str]:
    keys = ("action", "data", *(f"data.{key}" for key in TASK_KEYS))
    return {key: run.settings[key] for key in keys if key in run.settings}


def _stored(run: Run) -> dict[str, str]:
    task = task_of(run.config or {})
    if task.get("data") == "series" and "data.path" not in task:  # fitted to a DataFrame
        task["data/hash"] = str(run.metrics.get("data/hash"))
    return task


def task_of(config: dict[str, Any]) -> dict[str, str]:
    """The settings of a stored config that say what is fitted."""
    data, model = config.get("data", {"kind": "the model's own"}), config.get("model")
    if not isinstance(data, dict) or not isinstance(model, dict):
        return {}
    task: dict[str, Any] = {"data": data.get("_target_", data.get("kind"))}
    task |= {f"data.{key}": data.get(key) for key in TASK_KEYS}
    task |= {"action": config.get("action") if config.get("action") != "train" else None}
    if (kind := str(model.get("kind"))) in OWN_TARGETS:
        task |= {"model": kind} | {f"model.{key}": model.get(key) for key in OWN_TARGETS[kind]}
    elif kind == "flow":  # Its inputs are what it fits.
        task["data.inputs"] = data.get("inputs")
    elif data.get("kind") == "function" and not data.get("coefficients"):
        task["data.function"] = data.get("function") or "square"
    return {key: as_text(value) for key, value in task.items() if value is not None}
