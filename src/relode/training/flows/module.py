"""A continuous normalising flow.

Solving z′ = f(t, z) and ℓ′ = tr ∂f/∂z from z(0) = x, ℓ(0) = 0 gives log p(x) = log N(z(1); 0, I) + ℓ(1), and sampling
solves backward. That is a density only if the ODE is solved accurately. So the run's solver serves training alone, and
every score and every answer comes from the exact trace and a fine solver.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor

from relode import limits
from relode.errors import InputError
from relode.figures import densities
from relode.ode.integrator import Integrator
from relode.ode.solvers import Adaptive
from relode.training.flows.velocity import Velocity
from relode.training.flows.whitening import Whitening
from relode.training.plain.best import KeepBest

# Its log densities are right to about 1e-4 nats, and float32 can still meet it. With steps of its own, a point's
# density does not depend on the other points.
FINE_SOLVER = Adaptive("dopri5", rtol=1e-5, atol=1e-5, per_sample=True)
CHUNK = 1024  # points in one fine solve
# Training's clock runs up to this much faster or slower, so that no net can fit itself to the places of fixed steps.
MOST_WARP = 0.5
GRADIENT_NORM = 1.0  # about that of an ordinary batch, so that only a rare one is clipped
# Training stops after so many validations in a row whose NLL is that many nats a column above the best.
PATIENCE, MARGIN = 4, 0.003
# The average reaches back over this share of the steps so far. It takes out the noise of a high learning rate, so a
# small table can stop early and lose nothing by that.
AVERAGED_SHARE = 0.1
MOST_SCORED = 20_000  # training rows, past which train/nll is that of rows from all over
# In nats a column: with a greater gap between the two solvers' NLL, training has fitted its steps and not the data.
MOST_SOLVER_GAP = 0.02


class Transport(NamedTuple):
    """For each point: where the flow takes it, its log density, and ½∫‖f‖² dt."""

    latent: Tensor
    log_density: Tensor
    energy: Tensor


class NormalisingFlow(LightningModule):
    """The density of `columns`. Its data module gives batches of points, and has those of each part in `rows`.

    `kinetic` weighs the transport cost, which straightens the paths. `trace` is training's: "exact" or "hutchinson".
    The optimiser moves the `learner`, and the flow's `velocity` is a running average of that.
    """

    def __init__(
        self,
        integrator: Integrator,
        columns: Sequence[str],
        hidden: Sequence[int],
        activation: str,
        kinetic: float,
        trace: str,
    ) -> None:
        super().__init__()
        dimensions = limits.check_count("The number of columns", len(columns), limits.DENSITY_COLUMNS)
        self.integrator, self.columns, self.kinetic, self.trace = integrator, list(columns), kinetic, trace
        self.whitening, self.learner = Whitening(dimensions), Velocity(dimensions, hidden, activation)
        self.velocity = copy.deepcopy(self.learner).requires_grad_(False)
        self.warp, self.keep_best = MOST_WARP, KeepBest(margin=MARGIN * dimensions, patience=PATIENCE)

    def log_prob(self, x: Any) -> Tensor:
        """From (n, columns) to (n,), in the data's own units. It has a gradient if x needs one."""
        points = torch.as_tensor(x, dtype=torch.float64, device=self.device)
        if points.ndim != 2 or points.shape[1] != len(self.columns):
            raise InputError(f"log_prob takes the shape (n, {len(self.columns)}), not {tuple(points.shape)}.")
        if not points.isfinite().all():
            raise InputError("log_prob was given a NaN or an infinity.")
        with self._finely(), torch.set_grad_enabled(torch.is_grad_enabled() and points.requires_grad):
            found = self._in_chunks(lambda chunk: self.transport(chunk, self.velocity).log_density, points)
        return found.to(x.dtype) if isinstance(x, Tensor) and x.is_floating_point() else found

    @torch.no_grad()
    def sample(self, n: int) -> Tensor:
        """(n, columns), in float64 and in the data's own units, from PyTorch's random numbers."""
        count = limits.check_count("n", n, limits.POINTS, least=0)
        latent = torch.randn(count, len(self.columns)).to(self.velocity.output.weight)
        with self._finely():
            return self.whitening.inverse(self._in_chunks(lambda z: self._moved(z, [1.0, 0.0])[-1], latent))

    def forward(self, x: Any) -> Tensor:
        return self.log_prob(x)

    def transport(
        self, points: Tensor, network: Velocity, warp: float = 0.0, probe: Tensor | None = None
    ) -> Transport:
        """By the integrator's solver, in a time s with t = s + warp·s·(1 − s), which changes only where steps fall."""

        def field(s: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            rate = (1 + warp) - 2 * warp * s
            velocity, trace = network.with_trace(s + warp * s * (1 - s), state[0], probe)
            return rate * velocity, rate * trace[:, None], rate * velocity.square().sum(1, keepdim=True)

        whitened, log_slope = self.whitening(points)
        start = whitened.to(self.velocity.output.weight)
        nothing = start.new_zeros(len(start), 1)
        latent, growth, squares = (
            x[-1] for x in self.integrator(field, (start, nothing, nothing), [0.0, 1.0])
        )
        log_normal = -(latent.double().square() + math.log(2 * math.pi)).sum(1) / 2
        return Transport(
            latent=latent, log_density=log_normal + growth[:, 0] + log_slope, energy=squares[:, 0] / 2
        )

    def loss(self, points: Tensor) -> Tensor:
        warp = self.warp * (2 * torch.rand(()).item() - 1)
        probe = None
        if self.trace == "hutchinson":
            probe = (2 * torch.randint(2, points.shape) - 1).to(self.velocity.output.weight)
        moved = self.transport(points, self.learner, warp=warp, probe=probe)
        return (self.kinetic * moved.energy - moved.log_density).mean()

    def on_fit_start(self) -> None:
        if not self.trainer.ckpt_path:
            self.whitening.fit(self.rows["train"])

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        self.log("train/loss", loss := self.loss(batch))
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        self.average(self.global_step)

    @torch.no_grad()
    def average(self, steps: int) -> None:
        for mean, weight in zip(self.velocity.parameters(), self.learner.parameters(), strict=True):
            mean.lerp_(weight, 1 / (1 + AVERAGED_SHARE * steps))

    def validation_step(self, batch: Tensor, index: int) -> None:
        self.log("val/nll", nll := self.nll(batch), prog_bar=True)
        self.keep_best.note(self, self.trainer.strategy.broadcast(nll))

    def test_step(self, batch: Tensor, index: int) -> None:
        self.log("test/nll", self.nll(batch))

    def configure_callbacks(self) -> list[Callback]:
        return [self.keep_best]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val or GRADIENT_NORM, gradient_clip_algorithm)

    @property
    def input_columns(self) -> list[str]:
        return self.columns

    def predict_step(self, batch: Tensor, index: int) -> dict[str, Tensor]:
        """A row with a missing cell gets none."""
        is_whole, found = ~batch.isnan().any(1), batch.new_full([len(batch)], math.nan)
        found[is_whole] = self.log_prob(batch[is_whole])
        return {"log_density": found}

    def run_summary(self) -> dict[str, Any]:
        train, part = self.rows["train"], "test" if "test" in self.rows else "val"
        held_out = self.rows[part].to(self.device)
        with self._finely():
            inverse_error = self.inverse_error(held_out)
        with self.integrator.using():
            coarse_nll, coarse_error = self.solvers_nll(held_out), self.inverse_error(held_out)
        nll = self.nll(held_out)
        summary: dict[str, Any] = {
            "train/nll": self.nll(train[:: -(-len(train) // MOST_SCORED)]),
            f"gaussian/{part}/nll": _gaussian_nll(train, self.rows[part]),
            f"{part}/inverse_error": inverse_error,
            "solver/inverse_error": coarse_error,
            "solver/gap": nll - coarse_nll,
        }
        if abs(nll - coarse_nll) > MOST_SOLVER_GAP * len(self.columns):
            summary["solver/warning"] = (
                f"Training's solver is too coarse: its NLL is off by {abs(nll - coarse_nll):.3g} nats. The scores are "
                "those of a fine solver, and stand. For a better flow, raise solver.steps or model.kinetic."
            )
        if nll >= summary[f"gaussian/{part}/nll"]:
            summary["verdict"] = f"On the {part} data the flow is no better than a Gaussian."
        return summary | self._figures(held_out)

    @property
    def rows(self) -> dict[str, Tensor]:
        return self.trainer.datamodule.rows  # type: ignore[attr-defined]

    def nll(self, points: Tensor) -> float:
        return -self.log_prob(points).mean().item()

    def solvers_nll(self, points: Tensor) -> float:
        """What the integrator's solver makes of it. With too few steps that may be below the data's entropy."""
        return (
            -self._in_chunks(lambda chunk: self.transport(chunk, self.velocity).log_density, points)
            .mean()
            .item()
        )

    def inverse_error(self, points: Tensor) -> float:
        """The mean distance from a whitened point to where the integrator takes it by solving forward and back."""

        def distances(chunk: Tensor) -> Tensor:
            start = self.whitening(chunk)[0].to(self.velocity.output.weight)
            return (self._moved(self._moved(start, [0.0, 1.0])[-1], [1.0, 0.0])[-1] - start).norm(dim=1)

        return self._in_chunks(distances, points).mean().item()

    def _figures(self, held_out: Tensor) -> dict[str, Any]:
        data = self.rows["train"][: densities.DRAWN_POINTS].numpy()
        samples = self.sample(densities.SAMPLED_POINTS).cpu().numpy()
        starts = self.whitening(held_out[: densities.DRAWN_PATHS])[0].to(self.velocity.output.weight)
        with self._finely():
            paths = self._moved(starts, torch.linspace(0, 1, densities.PATH_TIMES).tolist())
        return {
            "density": densities.density(
                self.columns, data, samples, lambda x: self.log_prob(x).cpu().numpy()
            ),
            "samples": densities.samples_beside_data(self.columns, data, samples),
            "paths": densities.paths(self.columns, paths.cpu().numpy()),
        }

    def _moved(self, start: Tensor, times: list[float]) -> Tensor:
        return self.integrator(self.velocity, start, times)

    def _in_chunks(self, compute: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        return torch.cat([compute(chunk) for chunk in points.split(CHUNK)])

    @contextmanager
    def _finely(self) -> Iterator[None]:
        """Mixed precision serves training alone."""
        with (
            self.integrator.using(solver=FINE_SOLVER, gradient="direct"),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield


def _gaussian_nll(train: Tensor, points: Tensor) -> float:
    """Of the Gaussian with the training rows' mean and covariance."""
    mean, deviation, count = train.mean(0), train.std(0), train.shape[1]
    gaussian = torch.distributions.MultivariateNormal(0 * mean, train.T.corrcoef().reshape(count, count))
    return (deviation.log().sum() - gaussian.log_prob((points - mean) / deviation).mean()).item()
