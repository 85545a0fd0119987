"""model.ckpt and last.ckpt: tensors and plain containers, under a format version."""

import io
import platform
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.torch_version import TorchVersion

from relode import limits
from relode.errors import InputError, RelodeError
from relode.folder import CONFIG, LAST, MODEL
from relode.models.base import Model, rebuild
from relode.models.migration import migrate
from relode.storage import write_bytes
from relode.targets import check_trusted, risk

FORMAT = 3
# Before this release of PyTorch, a crafted file could get past `weights_only` and run code (CVE-2026-24747).
SAFE_PYTORCH = "2.10"
# These parts of a config serve training alone. Loading a model imports nothing that they name.
TRAINING_ONLY = ("logger", "callbacks", "optimizer", "data")
# These kinds are a user's module on its own batches, with no columns or scaling of ours around it.
UNWRAPPED = ("module", "lightning")


@cache
def versions() -> dict[str, str]:
    libraries = (
        "relode",
        "torch",
        "pytorch-lightning",
        "hydra-core",
        "torchdiffeq",
        "numba",
        "numpy",
        "scipy",
    )
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}


def describe(model: Model, config: dict[str, Any], state: dict[str, Any] | None = None) -> dict[str, Any]:
    """What `load` needs in a checkpoint. The `state` is by default the model's."""
    if state is None:
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    about = {"format": FORMAT, "versions": versions(), "config": config}
    return about | {"kind": model.kind, "spec": model.spec(), "state": state}


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """A file that could not be read again is refused while the one before it is still there."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise InputError(
            f"{path.name} would hold a {unsafe[0]}, which cannot be loaded safely. Let each state_dict of your own "
            "classes give only tensors, Python's numbers, text and plain containers."
        )
    write_bytes(path, buffer.getbuffer())


def reads_safely() -> bool:
    return TorchVersion(torch.__version__) >= SAFE_PYTORCH


def read_checkpoint(path: Path, trust: bool) -> dict[str, Any]:
    """The content, of which nothing is imported or built."""
    if not trust and not reads_safely():
        raise InputError(
            f"PyTorch {torch.__version__} may run code that {path} holds. Upgrade it to {SAFE_PYTORCH} or later. "
            "Or, if you trust the file, add trust=true (trust=True in Python)."
        )
    try:
        # PyTorch writes checksums, but reads on where they are wrong.
        with zipfile.ZipFile(path) as archive:
            if name := archive.testzip():
                raise zipfile.BadZipFile(name)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission denied.") from None
    except Exception:
        raise InputError(
            f"{path} is truncated or damaged, or holds more than tensors and plain containers. Copy it again."
        ) from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} is not a relode checkpoint.")
    if content["format"] > FORMAT:
        raise InputError(
            f"{path} has format version {content['format']}, newer than this release's {FORMAT}. Upgrade relode."
        )
    if missing := {"config", "kind", "spec", "state"} - content.keys():
        raise InputError(f"{path} is damaged: it lacks its {', '.join(sorted(missing))}.")
    if not isinstance(content["config"], dict):
        raise InputError(f"{path} is damaged: its config is no mapping.")
    try:
        migrate(content)
    except (TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged: its model is not one of format {content['format']}: {error!r}."
        ) from None
    return content


def read_model(run: str | PathLike[str], trust: bool) -> tuple[Model, dict[str, Any]]:
    """The model in a run's folder or a checkpoint file, and the config that it was made with."""
    path = Path(run).expanduser()
    if not path.exists():
        raise InputError(f"There is no run at {path}. Name a run's folder, or its {MODEL}.")
    if path.is_dir() and not (path / MODEL).exists():
        if (path / CONFIG).exists() and (path / LAST).exists():
            raise InputError(f"The run in {path} has no {MODEL} yet. Finish it with resume={path}.")
        raise InputError(f"{path} holds no {MODEL}. Name the folder of one trained run.")
    path = path / MODEL if path.is_dir() else path
    content = read_checkpoint(path, trust)
    check_trusted(
        [value for key, value in content["config"].items() if key not in TRAINING_ONLY], path, trust
    )
    # Class and column names are text, whatever they look like.
    check_trusted(content["spec"], path, trust, interpolations=False)
    try:
        tensors = [value for value in content["state"].values() if isinstance(value, torch.Tensor)]
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        # A user's module may keep constants outside its state, which casting would not reach.
        is_own = risk(content["spec"], interpolations=False) is not None
        precision = default_dtype(dtype) if is_own else nullcontext()
        with torch.random.fork_rng([]), _at_most(sum(map(torch.numel, tensors))), precision:
            model = rebuild(content["kind"], content["spec"])
            model.load_checkpoint(content, dtype)
    except RelodeError:
        raise
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError, StopIteration) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"The weights in {path} do not fit the model that it describes: {cause}") from None
    return model.eval(), content["config"]


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _at_most(weights: int) -> Iterator[None]:
    """A few bytes can describe a model that fills the memory, so building stops once it outgrows its `weights`."""
    room, thread = 4 * min(weights, limits.WEIGHTS) + 10_000, threading.get_ident()

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        nonlocal room
        if parameter is not None and not is_lazy(parameter) and threading.get_ident() == thread:
            room -= parameter.numel()
            if room < 0:
                raise RuntimeError(f"it is far larger than these {weights:,} numbers.")

    with register_module_parameter_registration_hook(count):
        yield


def load(run: str | PathLike[str], *, trust: bool = False) -> torch.nn.Module:
    """The model of a run's folder, on the CPU and in the data's own units.

    Nothing in the file is executed. A run with a field or a model of a user's own needs `trust=True` to import it.
    """
    model = read_model(run, trust)[0]
    return model.get_submodule("network") if model.kind in UNWRAPPED else model
