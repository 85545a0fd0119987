"""What a user can choose about a network and its ODEs. Nothing here loads PyTorch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from relode import limits
from relode.options import Count, NotNegative, Options, Pluggable, Positive, Steps, Whole, Width, Widths


class SolverOptions(Options):
    kind: str
    steps: Steps | None = None
    max_step: Positive | None = None
    rtol: Positive | None = None
    atol: Positive | None = None
    budget: Count | None = None
    per_sample: bool | None = None

    @property
    def adaptive(self) -> bool:
        return self.rtol is not None


class GradientOptions(Options):
    kind: Literal["direct", "adjoint", "checkpoint"]
    solver: str | None = None
    steps: Steps | None = None
    rtol: Positive | None = None
    atol: Positive | None = None
    monitor: Count | None = None


class FieldOptions(Pluggable):
    path: str | None = None
    width: Width | None = None
    hidden: Widths | None = None
    nodes: Annotated[Whole, Field(ge=1, le=limits.NODES)] | None = None
    horizon: Positive | None = None
    activation: Literal["tanh", "relu", "softplus", "sin"] | None = None
    control: Literal["constant", "piecewise_constant", "piecewise_linear", "polynomial"] | None = None
    damping: NotNegative | None = None
    linear: bool | None = None
    power: Annotated[Whole, Field(ge=1, le=9)] | None = None


@dataclass(frozen=True)
class OdeOptions:
    field: FieldOptions
    solver: SolverOptions
    gradient: GradientOptions
    backend: str = "auto"

    @property
    def allows_gauss_newton(self) -> bool:
        has_sensitivities = self.field.kind == "equations" or not self.solver.adaptive
        return has_sensitivities and self.gradient.kind == "direct"


class NetworkOptions(Pluggable):
    """A ResNet, a flow, a plan or a policy; or a user's module in their place."""

    decay: NotNegative | None = None
    smoothness: NotNegative | None = None
    levels: Annotated[Whole, Field(ge=1, le=12)] | None = None
    start: str | None = None
    blocks: Annotated[Widths, Field(min_length=1)] | None = None
    skip: bool | None = None
    kinetic: NotNegative | None = None
    trace: Literal["exact", "hutchinson"] | None = None
