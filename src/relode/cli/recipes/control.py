"""model=plan and model=policy, on a typed problem and perhaps the equations of a fit."""

import hashlib
import json
import math
from typing import Any

import torch
from torch import Tensor

from relode import limits
from relode.cli.config.groups import FOLDER
from relode.cli.config.settings import Settings
from relode.cli.recipes.recipe import Recipe
from relode.equations.control import ControlProblem, Fitted
from relode.equations.expressions import TIME
from relode.equations.files import read_equations
from relode.equations.parsing import parse
from relode.equations.plant import Plant
from relode.errors import InputError
from relode.models.checkpoints import read_model
from relode.models.integrators import chosen_integrator
from relode.models.own import SelfTraining
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive
from relode.training.control.solving import with_cost
from relode.training.plain.optimizers import Defaults

PLAN_EPOCHS, POLICY_EPOCHS, RATE, BATCH_SIZE, HIDDEN = 9, 8, 0.0015, 64, [32, 32]
CONTROL, PIECES, POLYNOMIAL_NODES, LEVELS = "piecewise_linear", 64, 12, 4
PIECES_PER_PERIOD = 6  # with which straight lines give a sine to 0.3 % of its energy
# Nothing is known of a plant's time scales, so only error control is safe. A policy's gradient is noisy anyway.
SOLVERS = {
    "plan": Adaptive(rtol=1e-6, atol=1e-9, per_sample=True),
    "policy": Adaptive(rtol=1e-4, atol=1e-5, per_sample=True),
}
STIFF_DECAY = 3000.0  # over the horizon. Stability alone would then ask a thousand explicit steps.
FIXED_STEPS = {"plan": 2, "policy": 64}  # between two nodes, and over the horizon


def recipe(settings: Settings) -> Recipe:
    data, kind = settings.data, settings.model.kind
    text = read_equations(data.path[0] if data.path else FOLDER / "data" / f"{data.kind}.ode")
    fitted = _fitted(data.fitted, settings.trust) if data.fitted else None
    problem = ControlProblem(text, fitted)
    rates = _rates(problem)
    control, notes = settings.field.control or CONTROL, list[str]()
    network: dict[str, Any] = {
        "_target_": "relode.ControlPlan" if kind == "plan" else "relode.ControlPolicy",
        "text": text,
        "fitted": fitted,
        "control": control,
        "nodes": settings.field.nodes or _usual_nodes(control, len(problem.controls), rates, notes),
        "levels": settings.model.levels or LEVELS,
    }
    used = {"field.control": control, "field.nodes": network["nodes"], "model.levels": network["levels"]}
    if kind == "policy":
        network["hidden"] = used["field.hidden"] = (
            HIDDEN if settings.field.hidden is None else settings.field.hidden
        )
        network["batch_size"] = used["data.batch_size"] = data.batch_size or BATCH_SIZE
    return Recipe(
        model=SelfTraining(network, solver=None, integrator=_integrator(settings, rates)),
        data_hash=hashlib.sha256(json.dumps([text, fitted]).encode()).hexdigest(),
        defaults=Defaults(epochs=PLAN_EPOCHS if kind == "plan" else POLICY_EPOCHS, lr=RATE),
        settings=used,
        notes=notes,
    )


def _usual_nodes(control: str, controls: int, rates: Tensor, notes: list[str]) -> int:
    """Enough pieces to follow the plant's fastest oscillation, as far as BFGS's matrices allow."""
    most = max(limits.PLAN_VALUES // controls - 1, 1)
    if control in ("constant", "polynomial"):
        return 1 if control == "constant" else min(POLYNOMIAL_NODES, most)
    # Modes that die within a period do not count.
    pieces, periods = PIECES, (rates.imag * (rates.imag > -rates.real)).max().item() / (2 * math.pi)
    while pieces < PIECES_PER_PERIOD * periods and 2 * pieces <= most:
        pieces *= 2
    while pieces > most:
        pieces //= 2
    if pieces < PIECES_PER_PERIOD * periods:
        notes.append(
            f"The plant oscillates {periods:.0f} times within the horizon, and a plan has room for only {pieces} pieces. "
            "If the controls must follow that, the result is far from the best. Shorten the horizon."
        )
    return pieces + (control == "piecewise_linear")


def _rates(problem: ControlProblem) -> Tensor:
    """The eigenvalues of the plant at the central start, times the horizon."""
    plant, idle = Plant(problem), torch.tensor(problem.idle, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(
        lambda y: plant(0.0, y, idle), with_cost(problem.central_start())
    )
    return torch.linalg.eigvals(jacobian.nan_to_num(0, 0, 0)) * problem.horizon


def _integrator(settings: Settings, rates: Tensor) -> Integrator:
    kind, ode = settings.model.kind, settings.ode
    if ode.solver.kind == "auto":
        usual, method = SOLVERS[kind], "radau5" if -rates.real.min() > STIFF_DECAY else "dopri5"
        chosen = {
            "kind": method,
            "rtol": usual.rtol,
            "atol": usual.atol,
            "per_sample": usual.per_sample,
        }
        ode = settings.model_copy(update={"solver": ode.solver.model_copy(update=chosen)}).ode
    return chosen_integrator(ode, steps=FIXED_STEPS[kind])


def _fitted(run: str, trust: bool) -> Fitted:
    from relode.identification.mechanistic.model import EquationModel

    model = read_model(run, trust)[0]
    if not isinstance(model, EquationModel):
        raise InputError(
            f"data.fitted={run} holds no typed equations. Name a run that was fitted with field=equations."
        )
    system = parse(model.text)
    reads_time = not system.sources(system.slopes).isdisjoint((TIME, model.facts.time))
    if reads_time and system.start_time != 0 and any(model.origins):
        raise InputError(
            f"The equations of {run} read the time, which began at {max(model.origins, key=abs):.10g} there, and begins "
            "at 0 in a control problem. Fit them with times that are counted from 0."
        )
    return Fitted(
        text=model.text, values=model.shared_values(), nets=model.networks(), clock=model.facts.time
    )
