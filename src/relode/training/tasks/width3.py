"""Training a ReLU net of width 3, and setting it beside the hand-set one."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor, nn

from relode import limits
from relode.data.options import FunctionOptions
from relode.figures.style import Figures
from relode.keys import Flat
from relode.models.base import Model
from relode.models.refinement import Metrics
from relode.models.relu import ReluNet
from relode.optim.criteria import Criterion
from relode.optim.fit import Fit
from relode.optim.objective import Batch
from relode.optim.options import TrainingOptions
from relode.optim.stages.stage import Outcome, Stage, Stages
from relode.optim.stages.stage_run import DivergenceError
from relode.relu.checks import checked_count
from relode.relu.measure import dead_units, measure, sample
from relode.relu.minimax import POWERS, Power, centred
from relode.relu.options import ReluOptions
from relode.relu.pieces import linear_pieces
from relode.relu.targets import resolve
from relode.relu.tents import UNIT
from relode.relu.width3 import MAX_DEPTH, Scaled, TentNet, constructed_start, random_start, tent_start
from relode.training.task import Predictions
from relode.training.tasks.function import FunctionTask, errors
from relode.training.tasks.networks import FIRST_ORDER_EFFORT

MOST_POINTS = 2**18
# The most steps of the stage that trains every weight, and the relative progress in ten below which it stops.
EFFORT = {"gauss_newton": (200, 2e-3), "lbfgs": (1000, 1e-4)}


class NetFit:
    """Trains a net from each of `inits` and keeps the best, in the scaled coordinates of `problem`.

    Only the constructor draws at random.
    """

    def __init__(self, task: FunctionTask, problem: Scaled, depth: int, inits: Sequence[str]) -> None:
        self.task, self.problem = task, problem
        self.optimizer, self.is_minimax = (
            task.training.choose_optimizer("gauss_newton"),
            task.net.loss == "max",
        )
        self.stage_count = len(inits) + ("tent" in inits) + len(POWERS) * self.is_minimax
        count = task.data.points or min(max(32 * 2**depth, 1024), 2**14)
        drawn = problem.points(limits.check_count("data.points", count, MOST_POINTS))
        self.inputs, self.outputs = (task.tensor(values) for values in drawn)
        self.held_out = [task.tensor(values) for values in problem.points(count)]
        makers: dict[str, Callable[[], TentNet | nn.Sequential]] = {
            "tent": lambda: tent_start(depth, *drawn),
            "constructed": lambda: constructed_start(depth, problem),
            "random": lambda: random_start(depth),
        }
        self.starts = {init: makers[init]().to(self.inputs) for init in inits}
        self.init, self.net, self.is_untrained = inits[0], self.starts[inits[0]], False

    def plain(self) -> nn.Sequential:
        return self.net.sequential().to(self.inputs) if isinstance(self.net, TentNet) else self.net

    def in_own_units(self) -> nn.Sequential:
        return self.problem.unscale(self.plain(), self.task.dtype)

    def fit(self, criterion: Criterion | None = None) -> Fit:
        return Fit(self.net, self.inputs, self.outputs, criterion)

    def stages(self, title: str = "") -> Generator[Stage, Outcome, str | None]:
        """Returns why training diverged, if it did."""
        trained, kept = [], []
        for init, net in self.starts.items():
            self.init, self.net = init, net
            if isinstance(self.net, TentNet):
                if error := (yield self._stage(f"{title}tents' peaks and sum", self.fit(), 1 / 4)).error:
                    return error
                self.net = self.plain()
            if self.is_minimax:  # Least squares can leave a peak of error that no small step removes.
                kept.append(self._candidate(is_untrained=init != "tent"))
            if error := (yield self._stage(f"{title}every weight, {self.init} start", self.fit(), 1)).error:
                return error
            trained.append((self.held_out_error(), self.init, self.net))
        _, self.init, self.net = min(trained)
        if not self.is_minimax:
            return None
        kept.append(self._candidate())
        for power in POWERS:
            largest = (self.net(self.inputs) - self.outputs).abs().max().item()
            objective = self.fit(Power(power, max(largest, torch.finfo(self.task.dtype).eps)))
            stage = self._stage(f"{title}error to the power {power}", objective, 1 / 8)
            stage.validate = None
            if error := (yield stage).error:
                break
            kept.append(self._candidate())
        _, best, self.init, self.is_untrained = min(kept, key=lambda candidate: candidate[0])
        self.net = best.to(self.inputs)
        return error

    def _candidate(self, is_untrained: bool = False) -> tuple[float, nn.Sequential, str, bool]:
        """The largest error of the net once it errs equally above and below, that net, and where it came from."""
        return (*centred(self.plain(), self.problem), self.init, is_untrained)

    def _stage(self, name: str, objective: Fit, share: float) -> Stage:
        steps, tolerance = EFFORT.get(self.optimizer, FIRST_ORDER_EFFORT)
        stage = Stage(
            name, objective, self.optimizer, round(share * steps), tolerance=tolerance, may_fail=True
        )
        # Adam moves every weight by about its rate, which must not undo a start that is already close.
        stage.lr = min(self._held_out_loss() ** 0.5 / 4, 0.01) if self.optimizer == "adam" else 0.01
        stage.damping, stage.goal = 1e-3, torch.finfo(self.task.dtype).eps ** 2
        stage.validate, stage.validate_every, stage.watch = self._held_out_loss, 5, self._watch
        return stage

    @torch.no_grad()
    def held_out_error(self) -> float:
        """By the measure that model.loss names."""
        inputs, outputs = self.held_out
        return (self.net(inputs) - outputs).abs().max().item() if self.is_minimax else self._held_out_loss()

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        inputs, outputs = self.held_out
        return (self.net(inputs) - outputs).square().mean().item()

    def _watch(self) -> dict[str, float]:
        if isinstance(self.net, TentNet):
            return {"net/dead_units": 0, "net/pieces": 2 ** len(self.net.logits)}
        pieces = linear_pieces(self.net, UNIT)
        dead = {"net/dead_units": dead_units(self.net, self.inputs.cpu().numpy())}
        return {**dead, **({} if pieces is None else {"net/pieces": pieces.count})}


class Width3Task(FunctionTask):
    validates = True

    def __init__(self, training: TrainingOptions, net: ReluOptions, data: FunctionOptions) -> None:
        super().__init__(training, net, data)
        depth, _ = net.needed("depth", "loss")
        self.depth = checked_count("depth", depth, MAX_DEPTH)
        # Each of these two is ahead on some functions, often by a factor of several.
        inits = [net.init] if net.init else ["tent", "constructed"]
        self.problem = Scaled(self.target, self.interval)
        self.net_fit = NetFit(self, self.problem, self.depth, inits)
        self.identify_target()
        self.stage_count = self.net_fit.stage_count
        self.adopt(self.net_fit.in_own_units())

    def optimizer(self) -> str:
        return self.net_fit.optimizer

    def settings(self) -> Flat:
        return super().settings() | {"model.init": self.net_fit.init, "data.points": len(self.net_fit.inputs)}

    def stages(self) -> Stages:
        error = yield from self.net_fit.stages()
        self.adopt(self.net_fit.in_own_units())
        if error:
            raise DivergenceError(error)

    def current_model(self) -> ReluNet:
        return ReluNet.of(self.net_fit.in_own_units(), self.interval).to(self.device, self.dtype)

    def batches(self, part: str) -> list[Batch]:
        return [tuple(self.net_fit.held_out)] if part == "val" else []

    def predict(self, batch: Batch) -> Predictions:
        """The held-out points are in scaled units, and so the scores are."""
        return self.net_fit.net(batch[0]), batch[1]

    def evaluate(self, part: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {f"{part}/loss": (outputs - targets).square().mean().item()}

    def objective(self) -> Fit:
        """The plain net's mean squared error in scaled units, without the interval's ends, which are kinks."""
        net_fit = self.net_fit
        net_fit.net = net_fit.plain()
        return Fit(net_fit.net, net_fit.inputs[1:-1], net_fit.outputs[1:-1])

    def restore(self, model: Model) -> None:
        assert isinstance(model, ReluNet)
        self.adopt(model.net)
        self.net_fit.net = self.problem.rescale(model.net).to(self.net_fit.inputs)

    def hand_set(self, depth: int) -> nn.Sequential:
        return self.problem.unscale(constructed_start(depth, self.problem), self.dtype)

    def score(self) -> Metrics:
        found = measure(self.model.net, self.target, self.interval)
        misses: Tensor = (self.net_fit.net(self.net_fit.inputs) - self.net_fit.outputs).double()
        mse = misses.square().mean().item()
        loss = misses.abs().max().item() if self.net_fit.is_minimax else mse
        metrics: Metrics = {"train/loss": loss, "train/mse": mse * self.problem.scale * self.problem.scale}
        lost = dead_units(self.model.net, sample(self.interval))
        metrics |= self.scores(found) | {"net/dead_units": lost, "net/init": self.net_fit.init}
        metrics |= errors("hand_set", measure(self.hand_set(self.depth), self.target, self.interval))
        coefficients = resolve(self.target)
        degree = torch.inf if callable(coefficients) else len(coefficients) - 1
        if degree > 2:
            self.notes.append(
                "The hand-set net is that of the parabola through the function's ends and middle."
            )
        if self.net_fit.is_untrained:
            self.notes.append(
                "No trained net had a smaller largest error than the start, shifted to err equally above and below."
            )
        dead = f"{lost} of its {3 * self.depth} units are dead: zero on the whole interval."
        remedy = "" if self.net_fit.init == "tent" else " model.init=tent starts with every unit alive."
        if found.pieces == 1 and degree > 1:
            return metrics | {
                "net/warning": f"The net has collapsed to a constant or a line, and {dead}{remedy}"
            }
        if lost:
            self.notes.append(f"The net has lost capacity, since {dead}{remedy}")
        return metrics

    def figures(self) -> Figures:
        return self.drawn({"trained net": self.model.net, "hand-set net": self.hand_set(self.depth)})
