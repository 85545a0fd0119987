"""The keywords of `relode.fit`: as options, and as a run's config."""

import copy
import dataclasses
import os
import re
from typing import Any

from pydantic import ValidationError
from torch import nn

from relode.equations.files import read_equations
from relode.equations.module import Equations
from relode.errors import InputError
from relode.identification.options import EnsembleOptions, RecordOptions
from relode.models.options import FieldOptions, GradientOptions, OdeOptions, SolverOptions
from relode.ode.solvers import Adaptive, FixedStep
from relode.options import Options, Positive, Seed, invalid


class Keywords(RecordOptions, EnsembleOptions):
    seed: Seed = 0
    max_time: Positive | None = None


def checked(kind: type[Options], /, **values: Any) -> Any:
    try:
        return kind(**values)
    except ValidationError as error:
        raise InputError(invalid(str(error.errors()[0]["loc"][0]), error.errors()[0])) from None


def equation_text(equations: Any, field: Any) -> str | None:
    if equations is not None and field is not None:
        raise InputError("Give either equations or field, not both.")
    if isinstance(field, Equations) or isinstance(equations, Equations):
        raise InputError(
            "A fit takes its guesses, bounds and starts from the text. Pass equations=module.text."
        )
    if isinstance(equations, os.PathLike) or (
        isinstance(equations, str) and re.fullmatch(r"[^=\n]+", equations)
    ):
        return read_equations(equations)
    if not isinstance(equations, str | None):
        raise InputError(f"equations must be text or a path, not {type(equations).__name__}.")
    return equations


def ode_options(field: Any, solver: Any, hidden: Any, activation: Any, is_typed: bool) -> OdeOptions:
    if not isinstance(solver, FixedStep | Adaptive | None):
        raise InputError(f"solver must be a relode.FixedStep or a relode.Adaptive, not {solver!r}.")
    given = {"method": "auto" if is_typed else "rk4"} if solver is None else dataclasses.asdict(solver)
    if given["method"] == "leapfrog":
        raise InputError("solver cannot be leapfrog, which serves the Hamiltonian field only.")
    chosen = checked(FieldOptions, kind="mlp", hidden=hidden, activation=activation)
    if is_typed:
        for name in chosen.given("hidden", "activation"):
            raise InputError(f"{name} shapes the built-in network, and does not apply to equations.")
        chosen = FieldOptions(kind="equations")
    elif field is not None:
        if not isinstance(field, nn.Module):
            raise InputError(f"field must be an nn.Module with forward(t, y), not {field!r}.")
        for name in chosen.given("hidden", "activation"):
            raise InputError(
                f"{name} shapes the built-in network, and does not apply to a field of your own."
            )
        name = f"{type(field).__module__}.{type(field).__qualname__}"
        chosen = FieldOptions(
            kind="custom", custom={"_target_": name, "_module_": copy.deepcopy(field).double()}
        )
    return OdeOptions(
        chosen, checked(SolverOptions, kind=given.pop("method"), **given), GradientOptions(kind="direct")
    )


def as_config(keywords: Keywords, ode: OdeOptions, paths: list[str]) -> dict[str, Any]:
    """The config of the command that does the same."""
    data = {
        "kind": "series",
        **({"path": paths} if paths else {}),
        **keywords.given(*RecordOptions.model_fields),
    }
    own = ode.field.custom
    return {
        "action": "train",
        "seed": keywords.seed,
        "optimizer": {"kind": "auto"},
        "solver": ode.solver.model_dump(exclude_none=True),
        "gradient": {"kind": "direct"},
        "field": {"_target_": own["_target_"]} if own else ode.field.model_dump(exclude_none=True),
        "data": data,
        "model": {"kind": "resnet", **keywords.given(*EnsembleOptions.model_fields)},
    }
