"""Networks whose depth is a computation: constructed ReLU nets, and ResNets as ODEs.

The names in `__all__` are the public interface. Each is imported on first use, so that the command can
answer `--help` without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relode.errors import InputError, RelodeError, SolveError
    from relode.ode.fields import AntisymmetricField, ConvField, HamiltonianField, LayerField, MLPField
    from relode.ode.sensitivity import Sensitivity
    from relode.ode.solve import solve
    from relode.ode.solvers import Adaptive, FixedStep, Stats

_HOMES = {
    "errors": ["InputError", "RelodeError", "SolveError"],
    "ode.fields": ["AntisymmetricField", "ConvField", "HamiltonianField", "LayerField", "MLPField"],
    "ode.sensitivity": ["Sensitivity"],
    "ode.solve": ["solve"],
    "ode.solvers": ["Adaptive", "FixedStep", "Stats"],
}
__all__ = [
    "Adaptive",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"relode.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'relode' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
