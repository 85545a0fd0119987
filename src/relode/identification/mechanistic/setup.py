"""From a request to the model that is to be fitted, at its guesses, and the records that train and test it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from relode.data.samples import digest
from relode.equations.compiled import Compiled, compiled
from relode.equations.parsing import parse
from relode.equations.system import System
from relode.errors import InputError
from relode.identification.doubts import OTHER_UNIT
from relode.identification.facts import Facts
from relode.identification.mechanistic.binding import implied_noise, read_training
from relode.identification.mechanistic.cells import cells_of
from relode.identification.mechanistic.likelihood import LeastSquares
from relode.identification.mechanistic.model import EquationModel
from relode.identification.mechanistic.parameters import first_guess
from relode.identification.records.checks import check_not_empty, with_outputs
from relode.identification.records.holds import (
    bridged,
    given_delays,
    given_holds,
    likely_holds,
)
from relode.identification.records.record import Columns, Record
from relode.identification.records.splits import hold_out
from relode.identification.request import Request
from relode.naming import setting


class Setup:
    """`other_holds` has, by the position of an input, a hold that its column does not rule out."""

    def __init__(self, text: str, request: Request, notes: list[str]) -> None:
        check_options(request)
        data, system, is_log = request.data, parse(text), request.data.residuals == "log"
        if request.ensemble.decay is not None and not system.nets:
            raise InputError(
                f"{setting('model.decay')} holds back the weights of net(…), but the equations have none."
            )
        columns, records = read_training(system, request.tables, data, notes)
        given = given_holds(data.hold, columns.inputs)
        self.hash = _digest(text, system, records, given or ["zoh"] * len(columns.inputs))
        check_not_empty(records, columns.outputs, "the data")
        self.split = hold_out(with_outputs(records, notes), data.test_fraction or 0.0)
        train = self.split.train
        check_not_empty(train, columns.outputs, "the training rows")
        if implied := implied_noise(system, records, columns.outputs, is_log):
            lines = "; ".join(implied.replace("`", "").splitlines())
            notes.append(f"Some cells are limits, which need a model of the noise. It is: {lines}")
            system = parse(f"{text}\n{implied}")
        code = compiled(system, tuple(columns.outputs), tuple(columns.inputs), columns.time)
        cells, self.guess = cells_of(train), first_guess(code, columns.outputs, train)
        _check_counts(code, cells.size, len(train))

        self.other_holds: dict[int, str] = {}
        holds = request.begun.holds if request.begun and request.is_limited else given
        facts = self._facts(system, columns, holds or self._holds(system, columns), request)
        self.are_holds_given = bool(holds)
        plain = ["plain"] * len(columns.outputs)
        is_scaled = data.residuals in (None, "scaled")
        self.model = EquationModel(
            text=text,
            implied=implied,
            facts=dataclasses.asdict(facts),
            labels=[record.label for record in train],
            origins=[float(record.times[0]) for record in train],
            weights=LeastSquares.by_deviations(cells, plain).weights.tolist()
            if is_scaled
            else [1.0] * len(plain),
            is_log=is_log,
            units=self.guess.units.tolist(),
            solver=request.ode.solver.model_dump(exclude_none=True),
            dead_times=[
                0.0 if name in facts.defaults else delay
                for name, delay in zip(
                    columns.inputs, given_delays(data.delay, columns.inputs, train), strict=True
                )
            ],
        )

    def _holds(self, system: System, columns: Columns) -> list[str]:
        """Only the slopes read an input between rows."""
        holds, acting = ["zoh"] * len(columns.inputs), system.sources(system.slopes)
        for index, name in enumerate(columns.inputs):
            if name in acting:
                holds[index], *others = likely_holds(self.split.train, index)
                if others:
                    self.other_holds[index] = others[0]
        return holds

    def _facts(self, system: System, columns: Columns, holds: list[str], request: Request) -> Facts:
        train, of_noise = self.split.train, system.of_noise_alone(columns.outputs)
        inputs = np.concatenate([bridged(record, holds).inputs for record in train])
        gaps = np.concatenate([np.diff(record.times) for record in train])
        gaps = gaps[gaps > 0]
        # Times that span decades, as a stiff system's do, have no usual step.
        is_even = len(gaps) and gaps.max() < OTHER_UNIT * gaps.min()
        return Facts(
            **vars(columns),
            ranges=np.column_stack([inputs.min(0), inputs.max(0)]).tolist(),
            holds=holds,
            gap=float(np.median(gaps)) if is_even else None,
            limited=request.is_limited,
            outliers=request.data.outliers is not False,
            finds_holds=request.data.hold is None,
            defaults={
                x: float(np.median(y)) for x, y in zip(columns.inputs, inputs.T, strict=True) if x in of_noise
            },
        )


def check_options(request: Request) -> None:
    data, model, ode, training = request.data, request.ensemble, request.ode, request.training
    reasons = {
        setting("data.saturation"): (data.saturation, "Write a limit into the equations, with min or max."),
        setting("model.latent"): (model.latent is not None, "They name all their states."),
        setting("model.ensemble"): ((model.ensemble or 1) > 1, "Their band comes from the standard errors."),
        setting("model.neural_term"): (model.neural_term, "Write net(…) where a term is unknown."),
        setting("model.effort"): (model.effort is not None, "Their search ends when its starts agree."),
        f"solver={ode.solver.kind}": (ode.solver.kind == "leapfrog", "Leave the solver out."),
        "solver.per_sample=false": (ode.solver.per_sample is False, "Each record takes its own steps."),
        f"gradient={ode.gradient.kind}": (
            ode.gradient.kind != "direct",
            "They are fitted by exact sensitivities.",
        ),
        "backend=torch": (ode.backend == "torch", "They are fitted on the kernels."),
        "trainer.accelerator": (training.device != "cpu", "They are fitted on the CPU."),
        "trainer.precision=32": (torch.empty(0).dtype != torch.float64, "They are fitted in float64."),
        "A first-order optimizer, L-BFGS or ranks": (
            training.choose_optimizer("gauss_newton") != "gauss_newton",
            "They are fitted by Gauss-Newton, which keeps to their bounds.",
        ),
    }
    for name, (is_given, reason) in reasons.items():
        if is_given:
            raise InputError(f"{name} does not apply to equations. {reason}")


def _digest(text: str, system: System, records: Sequence[Record], holds: list[str]) -> str:
    arrays = [np.frombuffer(text.encode(errors="replace"), np.uint8)]
    for record in records:
        doses = np.array([record.events[name] for name in system.dose_columns]).reshape(-1, len(record)).T
        arrays += [record.times, record.outputs, bridged(record, holds).inputs, doses]
        arrays += [cells for name, cells in record.events.items() if name not in system.dose_columns]
        arrays += [record.sides] if record.sides.any() else []
    return digest(arrays)


def _check_counts(code: Compiled, cells: int, records: int) -> None:
    count = sum(name is not None for name in code.names[: code.shared]) + records * (
        len(code.names) - code.shared
    )
    if cells <= count:
        raise InputError(
            f"Too few measurements: {cells} for {count} unknowns, estimated starts included. Fix some with =, give the "
            "starts, or measure more."
        )
