"""What a plan and a policy share: the problem, the fine simulation of the closed loop, and the scores."""

import math
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from relode import limits
from relode.equations.control import ControlProblem, Fitted
from relode.equations.plant import Plant
from relode.errors import InputError, SolveError
from relode.figures import control as drawing
from relode.ode.controls import Control
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive
from relode.training.control.solving import surviving, with_cost
from relode.training.control.timetable import Timetable, merged

STEPS_PER_EPOCH = 100  # between two validations
VALIDATION_STARTS, TEST_STARTS, DRAWN_STARTS = 64, 1000, 24
# Every run is scored on the same starts, whatever its seed.
VALIDATION_SEED, TEST_SEED = 1, 2
# Of the fine solver. Its absolute tolerance follows the size of the starts, if that is under 1.
RTOL, ATOL = 1e-9, 1e-11
ROWS = 201  # of a simulation. They also keep the fine solver from stepping over a narrow obstacle.
SAME_COST = 1e-6  # the share within which two solves of one path may differ
TAILS = (
    "Starts are normal, so a few lie three deviations off: is that still a state that the plant can be in?"
)

# The states (times, n, states + 1) and the controls (times, n, controls) from some starts.
Paths = tuple[Tensor, Tensor]


class Controller(LightningModule):
    """A module (t, states) → controls for the problem in `text`, whose plans lie on a `control` grid of `nodes`.

    Its batches are starts. Scores come from the problem as it was typed, by a fine solver.
    """

    def __init__(
        self, integrator: Integrator, text: str, fitted: Fitted | None, control: str, nodes: int
    ) -> None:
        super().__init__()
        self.integrator, self.problem = integrator, ControlProblem(text, fitted)
        self.states, self.controls = list(self.problem.states), list(self.problem.controls)
        self.plant, self.horizon = Plant(self.problem), self.problem.horizon
        limits.check_count("field.nodes times the controls", nodes * len(self.controls), limits.PLAN_VALUES)
        self.timetable = Timetable(Control(control, nodes, self.horizon), self.plant.switch_times)
        # The fine solver stops at all `times`, of which a simulation shows the `rows`.
        shown = np.linspace(0, self.horizon, ROWS)
        self.times = merged(self.timetable.times, shown)
        self.rows = np.abs(shown[:, None] - self.times).argmin(1)
        size = self.problem.starts(torch.ones(1, len(self.states))).abs().max().item()
        self.fine_solver = Adaptive(rtol=RTOL, atol=ATOL * min(size or 1.0, 1.0), per_sample=True)

    def simulate(self, starts: Tensor) -> Paths:
        """Under this controller, by the fine solver, at `self.times`."""
        raise NotImplementedError

    def follow(self, plans: Tensor, starts: Tensor) -> Paths:
        """The same under `plans` (the timetable's times, n or 1, controls)."""
        controls, hold = self.timetable.at(plans, self.times).expand(-1, len(starts), -1), self.timetable.hold
        with self.finely():
            states = self.integrator(self.plant, with_cost(starts), self.times, inputs=controls, hold=hold)
        return states, controls

    def finely(self) -> Any:
        method = "radau5" if self.integrator.solver.method == "radau5" else "dopri5"
        solver = Adaptive(method, rtol=self.fine_solver.rtol, atol=self.fine_solver.atol, per_sample=True)
        return self.integrator.using(solver=solver, gradient="direct")

    @torch.no_grad()
    def costs(self, starts: Tensor) -> Tensor:
        """From each start. Where the plant cannot be solved it is infinite."""
        return surviving(lambda rows: self._cost_of(*self.simulate(starts[rows])), len(starts))

    @torch.no_grad()
    def plan_costs(self, plans: Tensor) -> Tensor:
        """Of each of the `plans` (the timetable's times, n, controls), from the central start."""
        starts = self.central_start().expand(plans.shape[1], -1)
        return surviving(lambda rows: self._cost_of(*self.follow(plans[:, rows], starts[rows])), len(starts))

    def central_start(self) -> Tensor:
        return self.problem.central_start()[None].to(self.device)

    def new_starts(self, count: int, seed: int) -> Tensor:
        noise = torch.randn(
            count, len(self.states), generator=torch.Generator().manual_seed(seed), dtype=torch.float64
        )
        return self.problem.starts(noise if any(self.problem.deviations) else noise[:1]).to(self.device)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(range(STEPS_PER_EPOCH), batch_size=None)  # type: ignore[arg-type]

    def val_dataloader(self) -> DataLoader:
        return DataLoader([self.new_starts(VALIDATION_STARTS, VALIDATION_SEED)], batch_size=None)  # type: ignore[arg-type]

    def test_dataloader(self) -> DataLoader:
        return DataLoader([self.new_starts(TEST_STARTS, TEST_SEED)], batch_size=None)  # type: ignore[arg-type]

    def test_step(self, batch: Tensor, index: int) -> None:
        if (costs := self.costs(batch)).isfinite().all():
            self.log("test/cost", costs.mean())
        else:
            self.log("test/failed", (~costs.isfinite()).double().mean())

    @property
    def input_columns(self) -> list[str]:
        return self.states

    def predict_step(self, batch: Tensor, index: int) -> dict[str, Tensor]:
        """The simulation from each row's start. The last row of each has the whole cost, the final one included."""
        for row, column in batch.isnan().nonzero().tolist():
            raise InputError(f"Start {row + 1} has no value for {self.states[column]}.")
        limits.check_count("The number of starts", len(batch), limits.POINTS // ROWS)
        try:
            states, controls = (values[self.rows] for values in self.simulate(batch))
        except SolveError as error:
            first = int(self.costs(batch).isinf().double().argmax())
            raise SolveError(
                f"Start {first + 1} cannot be simulated. {error}", error.reason, error.time
            ) from None
        spent = torch.cat([states[:-1, :, -1], self._cost_of(states, controls)[None]])
        numbers, times = (
            torch.arange(1, len(batch) + 1).expand(ROWS, -1),
            batch.new_tensor(self.times[self.rows]),
        )
        named = dict(
            zip(
                (*self.states, *self.controls),
                torch.cat([states[..., :-1], controls], -1).unbind(-1),
                strict=True,
            )
        )
        columns = {
            _free("start", named): numbers,
            "t": times[:, None].expand_as(spent),
            **named,
            _free("cost", named): spent,
        }
        return {name: values.T.flatten() for name, values in columns.items()}

    def run_summary(self) -> dict[str, Any]:
        centre, starts = self.central_start(), self.new_starts(TEST_STARTS, TEST_SEED)
        try:
            nominal = self.predict_step(centre, 0)
        except SolveError as error:
            raise SolveError(
                f"Under the best controls that were found, the plant cannot be solved. {error}"
            ) from None
        cost = self.costs(centre).item()
        summary: dict[str, Any] = {"nominal/cost": cost, "nominal": dict(list(nominal.items())[1:])}
        summary |= self._beside_doing_nothing(cost, centre, starts)
        if failed := self.trainer.callback_metrics.get("test/failed"):
            summary["warning"] = (
                f"From {failed:.1%} of new starts the plant cannot be solved, so there is no test/cost. {TAILS}"
            )
        drawn = starts[:DRAWN_STARTS]
        states, controls = self.simulate(torch.cat([centre, drawn[self.costs(drawn).isfinite()]]))
        signals = drawing.Signals(
            self.times, self.states, states[..., :-1].cpu().numpy(), self.controls, controls.cpu().numpy()
        )
        summary["signals"] = drawing.over_time(signals, self.problem.low, self.problem.high)
        return summary | ({"paths": drawing.in_the_plane(signals)} if len(self.states) > 1 else {})

    def _beside_doing_nothing(self, cost: float, centre: Tensor, starts: Tensor) -> dict[str, Any]:
        if not math.isfinite(idle := self.idle_cost(centre)):
            return {
                "idle/verdict": "Doing nothing has no finite cost: the plant then cannot be solved to the horizon."
            }
        found: dict[str, Any] = {"idle/nominal/cost": idle}
        if math.isfinite(scattered := self.idle_cost(starts)):
            found["idle/test/cost"] = scattered
        else:
            found["idle/verdict"] = f"From some new starts, doing nothing has no finite cost. {TAILS}"
        tested = float(self.trainer.callback_metrics.get("test/cost", math.inf))
        if not (_is_lower(cost, idle) or _is_lower(tested, scattered)):
            found["verdict"] = "The controls are no better than doing nothing."
        return found

    def idle_cost(self, starts: Tensor) -> float:
        idle = starts.new_tensor(self.problem.idle).expand(len(self.timetable.times), 1, -1)
        try:
            return self._cost_of(*self.follow(idle, starts)).mean().item()
        except SolveError:
            return math.inf

    def _cost_of(self, states: Tensor, controls: Tensor) -> Tensor:
        return self.plant.cost(states[-1], controls[-1]).nan_to_num(math.inf, math.inf, math.inf)

    def checked(self, t: Any, states: Any) -> tuple[Tensor, Tensor]:
        """The arguments of `forward`, in float64."""
        time, states = (torch.as_tensor(x, dtype=torch.float64, device=self.device) for x in (t, states))
        if time.numel() != 1 or states.ndim != 2 or states.shape[1] != len(self.states):
            raise InputError(
                f"The controller takes one time and states of the shape (batch, {len(self.states)}), not "
                f"{tuple(time.shape)} and {tuple(states.shape)}."
            )
        return time.reshape(()), states


def _is_lower(cost: float, other: float) -> bool:
    return cost < other and not math.isclose(cost, other, rel_tol=SAME_COST)


def _free(name: str, taken: dict[str, Tensor]) -> str:
    """The name of a column, which yields to a state or a control."""
    return _free(f"{name}_", taken) if name in taken else name
