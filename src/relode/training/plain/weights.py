"""Keeps a module's trained weights through the hooks that Lightning calls again before it validates or tests."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden

from relode.errors import InputError, enumerated
from relode.training.plain.hooks import overriding

BUILDING_HOOKS = ("setup", "configure_model")


def building_hooks(module: LightningModule) -> list[str]:
    return [name for name in BUILDING_HOOKS if is_overridden(name, module)]


@contextmanager
def keeping_weights(module: LightningModule, hooks: list[str]) -> Iterator[None]:
    """The last of the `hooks` gives the weights back, to whichever layers the module has by then."""
    if not hooks:
        yield
        return
    trained = copy.deepcopy(module.state_dict())
    restoring = partial(_call_and_restore, getattr(module, hooks[-1]), module, trained)
    with overriding(module, **{hooks[-1]: restoring}):
        yield


def _call_and_restore(
    hook: Callable[..., None], module: LightningModule, trained: dict[str, Any], **arguments: Any
) -> None:
    hook(**arguments)
    try:
        if not (homeless := module.load_state_dict(trained, strict=False).unexpected_keys):
            return
        cause = f"they lack {enumerated(homeless)}."
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
    raise InputError(
        f"The module built other layers to be scored than it trained: {cause} Build them only if stage == 'fit'."
    )
