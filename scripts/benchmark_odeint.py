"""Time a user's own modules through relode's odeint, torchdiffeq's and jitted diffrax, and print Markdown tables.

Needs the `benchmark` extra and an idle Linux machine; takes about two minutes. Everything is float64, on one core, at
the default tolerances. A time is the best of several rounds in which the contenders take turns. Name parts to run
only those: fast, slow, first.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

# This comes first, since it sets up the core and the libraries.
from benchmark_kernels import DiffraxRK4, check_equal, figure, race, table  # isort: skip

import diffrax
import jax
import jax.numpy as jnp
import torch
import torchdiffeq
from torch import nn

import relode


class Spiral(nn.Module):
    def __init__(self, hidden=50):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, 2))

    def forward(self, t, y):
        return self.net(y**3)


class LotkaVolterra(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([1.5, 1.0, 3.0, 1.0]))

    def forward(self, t, y):
        a, b, c, d = self.rates
        prey, hunters = y[0], y[1]
        return torch.stack([a * prey - b * prey * hunters, d * prey * hunters - c * hunters])


class SEIR(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta, self.sigma, self.gamma = (nn.Parameter(torch.tensor(rate)) for rate in (0.6, 0.2, 0.1))

    def forward(self, t, y):
        s, e, i, _ = y
        infected, ill, recovered = self.beta * s * i, self.sigma * e, self.gamma * i
        return torch.stack([-infected, infected - ill, ill - recovered, recovered])


class Latent(nn.Module):
    def __init__(self, width=4, hidden=20):
        super().__init__()
        self.first, self.second, self.third = (
            nn.Linear(width, hidden),
            nn.Linear(hidden, hidden),
            nn.Linear(hidden, width),
        )
        self.elu, self.nfe = nn.ELU(inplace=True), 0

    def forward(self, t, y):
        self.nfe += 1
        return self.third(self.elu(self.second(self.elu(self.first(y)))))


class Branching(Spiral):
    def forward(self, t, y):
        return self.net(y**3) * (1 if t.item() < 10 else 0)


class Checking(Spiral):
    def forward(self, t, y):
        assert y.isfinite().all()
        return self.net(y**3)


def jax_spiral(t, y, weights):
    return jnp.tanh(y**3 @ weights[0].T + weights[1]) @ weights[2].T + weights[3]


def jax_latent(t, y, weights):
    hidden = jax.nn.elu(jax.nn.elu(y @ weights[0].T + weights[1]) @ weights[2].T + weights[3])
    return hidden @ weights[4].T + weights[5]


def by_torch(odeint, field, y0, times, **options):
    weights = list(field.parameters())
    return lambda: torch.autograd.grad(odeint(field, y0, times, **options).square().mean(), weights)


def by_diffrax(jax_field, field, y0, times, method="dopri5"):
    """With a checkpoint for every step that it may take, so that nothing is computed twice: its fastest setting."""
    is_fixed, steps = method == "rk4", len(times) - 1
    options = {"solver": DiffraxRK4(), "dt0": times[1].item(), "saveat": diffrax.SaveAt(t0=True, steps=True)}
    if not is_fixed:
        options = {
            "solver": diffrax.Dopri5(),
            "dt0": None,
            "saveat": diffrax.SaveAt(ts=jnp.array(times.numpy())),
        }
        options["stepsize_controller"] = diffrax.PIDController(rtol=1e-7, atol=1e-9)

    def solution(weights, y0, steps):
        adjoint, term = diffrax.RecursiveCheckpointAdjoint(checkpoints=steps), diffrax.ODETerm(jax_field)
        return diffrax.diffeqsolve(
            term,
            t0=0.0,
            t1=times[-1].item(),
            y0=y0,
            args=weights,
            max_steps=steps,
            adjoint=adjoint,
            **options,
        )

    arguments = [jnp.array(weight.detach().numpy()) for weight in field.parameters()], jnp.array(y0.numpy())
    if not is_fixed:
        steps = int(jax.jit(lambda *given: solution(*given, 1024).stats["num_steps"])(*arguments)) + 2
    function = jax.jit(jax.grad(lambda *given: jnp.square(solution(*given, steps).ys).mean()))
    return lambda: jax.block_until_ready(function(*arguments))


def row(name, arguments, backend, function="odeint", jax_field=None, **options):
    stats = relode.Stats()
    own = by_torch(partial(getattr(relode, function), stats=stats), *arguments, **options)
    peers = [by_torch(getattr(torchdiffeq, function), *arguments, **options)]
    peers += [by_diffrax(jax_field, *arguments, **options)] if jax_field else []
    found = own()
    if stats.backend != backend:
        sys.exit(f"{name} ran on the backend {stats.backend}: {stats.reason}")
    error = max(check_equal(name, peer(), found, tolerance=1e-4) for peer in peers)
    best, *others = race(own, *peers, rounds=5 if backend == "fused" else 15)
    cells = [f"{figure(other)} ({figure(other / best)}×)" for other in others]
    return [name, figure(best), *cells, *[""] * (2 - len(cells)), f"{error:.0e}"]


HEADERS = ["Work", "relode", "torchdiffeq", "diffrax", "Gradients differ by"]


def spiral(batch, kind=Spiral, **options):
    torch.manual_seed(0)
    return kind(**options), torch.randn(batch, 2), torch.linspace(0, 1.5, 31)


def fast():
    rows = [
        row(f"2→50→2 on y³, dopri5, batch {n}", spiral(n), "fused", jax_field=jax_spiral)
        for n in (1, 20, 256)
    ]
    rows += [
        row(f"… by odeint_adjoint, batch {n}", spiral(n), "fused", "odeint_adjoint") for n in (1, 20, 256)
    ]
    rows += [
        row(
            "Lotka–Volterra to T = 10", (LotkaVolterra(), torch.ones(2), torch.linspace(0, 10, 101)), "fused"
        ),
        row(
            "SEIR to T = 100",
            (SEIR(), torch.tensor([0.99, 0, 0.01, 0]), torch.linspace(0, 100, 101)),
            "fused",
        ),
    ]
    latent = Latent(), torch.randn(100, 4), torch.linspace(0, 1, 51)
    rows.append(row("4→20→20→4, ELU, rk4, batch 100", latent, "fused", jax_field=jax_latent, method="rk4"))
    table("On the kernels: loss and gradient, in ms, and as a multiple of relode's time", HEADERS, rows)


def slow():
    wide = Latent(64, 1024), torch.randn(64, 64), torch.linspace(0, 1, 5)
    rows = [
        row("A field that checks for NaN, dopri5, batch 20", spiral(20, Checking), "torch"),
        row("A field that calls t.item(), dopri5, batch 20", spiral(20, Branching), "torch"),
        row("… by odeint_adjoint", spiral(20, Branching), "torch", "odeint_adjoint"),
        row("64→1024→1024→64, rk4, 4 steps, batch 64", wide, "torch", method="rk4"),
    ]
    table("Off the kernels", HEADERS, rows)


FIRST_CALLS = """
import time, torch, relode
y0, times = torch.ones(20, 2).double(), torch.linspace(0, 1, 9)
for activation in (torch.nn.Tanh(), torch.nn.SiLU()):
    net = torch.nn.Sequential(torch.nn.Linear(2, 50), activation, torch.nn.Linear(50, 2)).double()
    start = time.perf_counter()
    relode.odeint(lambda t, y: net(y**3), y0, times, backend="fused").sum().backward()
    print(f"{time.perf_counter() - start:.2f}")
"""


def first():
    with tempfile.TemporaryDirectory() as cache:
        run = partial(
            subprocess.check_output,
            [sys.executable, "-c", FIRST_CALLS],
            env=os.environ | {"NUMBA_CACHE_DIR": cache},
            text=True,
        )
        rows = [[name, *run().split()] for name in ("With an empty cache", "In a later process")]
    table("The first loss and gradient, in s", ["", "The process's first field", "Its second"], rows)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (fast, slow, first)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
