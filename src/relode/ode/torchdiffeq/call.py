"""The arguments of one call of `odeint` or `odeint_adjoint`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

State = Tensor | tuple[Tensor, ...]
ADAPTIVE = (None, "dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
CALLBACKS = [
    f"callback_{name}{end}" for name in ("step", "accept_step", "reject_step") for end in ("", "_adjoint")
]


class Method(NamedTuple):
    method: Any
    rtol: Any
    atol: Any
    options: Any

    @property
    def is_adaptive(self) -> bool:
        return self.method in ADAPTIVE


class Call(NamedTuple):
    """They are as the user gave them, and so may be wrong. In `adjoint`, None follows `forward`."""

    func: Any
    y0: Any
    t: Any
    forward: Method
    event_fn: Callable[..., Tensor] | None = None
    adjoint: Method | None = None
    adjoint_params: tuple[Tensor, ...] | None = None

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.y0 if isinstance(self.y0, tuple) else (self.y0,)

    @property
    def backward(self) -> Method:
        assert self.adjoint is not None
        return Method(
            *(
                usual if given is None else given
                for given, usual in zip(self.adjoint, self.forward, strict=True)
            )
        )

    @property
    def is_refused(self) -> bool:
        """Whether torchdiffeq's adjoint could not tell its parameters or its options."""
        if self.adjoint is None:
            return False
        lacks_options = self.forward.options is not None and self.adjoint.options is None
        has_own_method = self.adjoint.method not in (None, self.forward.method)
        return (has_own_method and lacks_options) or (
            self.adjoint_params is None and not isinstance(self.func, nn.Module)
        )
