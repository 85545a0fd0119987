"""An experiment framework for neural ODEs, with fast solvers, tested gradients, and fits of ODEs to measurements.

The names in `__all__` are the public interface. Each is imported on first use, so that the command can
answer `--help` without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relode.equations.module import Equations
    from relode.errors import AccuracyWarning, InputError, RelodeError, SolveError
    from relode.identification.fitting import fit
    from relode.models.checkpoints import load
    from relode.ode.derivatives.sensitivity import Sensitivity
    from relode.ode.fields import AntisymmetricField, ConvField, HamiltonianField, LayerField, MLPField
    from relode.ode.integrator import Integrator
    from relode.ode.solve import solve
    from relode.ode.solvers import Adaptive, FixedStep, Stats
    from relode.ode.torchdiffeq.functions import odeint, odeint_adjoint, odeint_event
    from relode.relu.polynomial import polynomial_net
    from relode.relu.products import square_net
    from relode.relu.tents import bump_net
    from relode.training.control.plan import ControlPlan
    from relode.training.control.policy import ControlPolicy
    from relode.training.flows.module import NormalisingFlow

_HOMES = {
    "equations.module": ["Equations"],
    "errors": ["AccuracyWarning", "InputError", "RelodeError", "SolveError"],
    "ode.torchdiffeq.functions": ["odeint", "odeint_adjoint", "odeint_event"],
    "ode.fields": ["AntisymmetricField", "ConvField", "HamiltonianField", "LayerField", "MLPField"],
    "ode.integrator": ["Integrator"],
    "ode.derivatives.sensitivity": ["Sensitivity"],
    "ode.solve": ["solve"],
    "ode.solvers": ["Adaptive", "FixedStep", "Stats"],
    "relu.polynomial": ["polynomial_net"],
    "relu.products": ["square_net"],
    "relu.tents": ["bump_net"],
    "identification.fitting": ["fit"],
    "models.checkpoints": ["load"],
    "training.control.plan": ["ControlPlan"],
    "training.control.policy": ["ControlPolicy"],
    "training.flows.module": ["NormalisingFlow"],
}
__all__ = [
    "AccuracyWarning",
    "Adaptive",
    "AntisymmetricField",
    "ControlPlan",
    "ControlPolicy",
    "ConvField",
    "Equations",
    "FixedStep",
    "HamiltonianField",
    "InputError",
    "Integrator",
    "LayerField",
    "MLPField",
    "NormalisingFlow",
    "RelodeError",
    "Sensitivity",
    "SolveError",
    "Stats",
    "bump_net",
    "fit",
    "load",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "polynomial_net",
    "solve",
    "square_net",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"relode.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'relode' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
