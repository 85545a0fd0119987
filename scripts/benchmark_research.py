"""Time the fields that researchers train, through relode's public calls with backend="auto", and print Markdown tables.

Needs the `benchmark` extra and an idle Linux machine; takes about three minutes. A time is that of a
loss and its gradient on one core, and the best of several rounds in which the contenders take turns. Name parts to run
only those: wide, flows, calls, stiff, samples, choice.

To see what a processor without AVX-512 would do, set ATEN_CPU_CAPABILITY=avx2, MKL_ENABLE_INSTRUCTIONS=AVX2,
NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx2,+fma.
"""

import itertools
import os
import statistics
import sys
from functools import partial

# Either would keep NumPy's matrix product, which stands for the processor's limit, from its best code.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

# This comes first, since it sets up the core and the libraries.
from benchmark_kernels import check_equal, figure, first_call, race, table, with_gradient  # isort: skip

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdiffeq
import torchode
from benchmark_odeint import Spiral, by_torch
from torch import nn

import relode


class MLP(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.Tanh())]
        self.net = nn.Sequential(*layers[:-1])

    def forward(self, t, y):
        return self.net(y)


def divergence(slope, z):
    rows = (torch.autograd.grad(slope[:, i].sum(), z, create_graph=True)[0] for i in range(z.shape[1]))
    return sum(row[:, i] for i, row in enumerate(rows))


class Flow(MLP):
    """The points and their log density, with the exact trace."""

    def velocity(self, t, z):
        return self.net(torch.cat([z, t.expand(len(z), 1)], 1))

    def forward(self, t, state):
        with torch.enable_grad():
            z = state[0].requires_grad_()
            slope = self.velocity(t, z)
            return slope, -divergence(slope, z)[:, None]


class HyperFlow(Flow):
    """A sum of planar flows, whose weights a network makes of the time."""

    def __init__(self, width=64):
        super().__init__(1, 32, 32, 7 * width)
        self.width = width

    def velocity(self, t, z):
        width = self.width
        inward, outward, gate, bias = self.net(t.reshape(1, 1))[0].split([2 * width] * 3 + [width])
        hidden = torch.tanh(z.expand(width, -1, -1) @ inward.reshape(width, 2, 1) + bias.reshape(width, 1, 1))
        return (hidden @ (outward * gate.sigmoid()).reshape(width, 1, 2)).mean(0)


class Pendulum(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.torque = nn.Parameter(torch.tensor(1.0)), 0.0

    def forward(self, t, y):
        return torch.stack([y[1], self.torque - 9.81 / self.length * torch.sin(y[0])])


def beside_torchdiffeq(name, work):
    """`work(odeint)` gives the function to time."""
    stats = relode.Stats()
    own, peer = work(partial(relode.odeint, stats=stats)), work(torchdiffeq.odeint)
    check_equal(name, own(), peer(), tolerance=1e-2)
    best, other = race(own, peer)
    return [name, stats.backend, figure(best), f"{figure(other / best)}×"]


BESIDE = ["Work", "Backend", "relode, ms", "torchdiffeq"]


def by_scan(field, y0, steps):
    def slope(weights, y):
        for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            y = jnp.tanh(y @ matrix.T + bias)
        return y @ weights[-2].T + weights[-1]

    def loss(weights, y0):
        h, f = 1 / steps, partial(slope, weights)

        def step(y, _):
            k1 = f(y)
            k2 = f(y + h / 3 * k1)
            k3 = f(y + h * (k2 - k1 / 3))
            y = y + h / 8 * (k1 + 3 * (k2 + k3) + f(y + h * (k1 - k2 + k3)))
            return y, y

        return jnp.square(jnp.concatenate([y0[None], jax.lax.scan(step, y0, length=steps)[1]])).mean()

    arguments = [jnp.array(weight.detach().numpy()) for weight in field.parameters()], jnp.array(y0.numpy())
    function = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(function(*arguments))


def wide(batch=256, steps=10, size=1536):
    matrix, times, rows = np.ones((size, size), np.float32), torch.linspace(0, 1, steps + 1), []
    by_torch(relode.odeint, MLP(2, 2), torch.ones(batch, 2), times, method="rk4")()  # compiles the steppers
    for d, w in ((2, 64), (8, 96), (16, 128), (32, 256), (64, 512)):
        field, y0, stats = MLP(d, w, w, d), torch.randn(batch, d), relode.Stats()
        own = by_torch(partial(relode.odeint, stats=stats), field, y0, times, method="rk4")
        peers = by_scan(field, y0, steps), by_torch(torchdiffeq.odeint, field, y0, times, method="rk4")
        found, first = first_call(own)
        for peer in peers:
            check_equal(f"width {w}", peer(), found, tolerance=1e-4)
        best, product, *others = race(own, lambda: matrix @ matrix, *peers)
        # Three products for each weight, sample and evaluation, each of two operations.
        rate, limit = 6 * (2 * d + w) * w * batch * 4 * steps / best / 1e6, 2 * size**3 / product / 1e6
        ratios = [f"{figure(other / best)}×" for other in others]
        share = f"{100 * rate / limit:.0f} % of {limit:.0f}"
        rows.append([f"{d}, {w}", stats.backend, figure(best), share, *ratios, f"{first:.2f}"])
    headers = ["d, w", "Backend", "ms", "GFLOP/s", "lax.scan", "torchdiffeq", "First call, s"]
    table("d→w→w→d, 10 RK4 steps, batch 256, float32", headers, rows)


def flows():
    def likelihood(field, batch, times, options, odeint):
        def loss():
            z, change = odeint(field, start, times, **options)
            return (z[-1].square().sum(1, keepdim=True) / 2 + change[-1]).mean()

        start = torch.randn(batch, 2, generator=torch.Generator().manual_seed(0)), torch.zeros(batch, 1)
        return with_gradient(loss, list(field.parameters()))

    exact = Flow(3, 32, 32, 2), 256, torch.linspace(0, 1, 9), {"method": "rk4"}
    hyper = HyperFlow(), 512, torch.tensor([10.0, 0.0]), {"rtol": 1e-5, "atol": 1e-5}
    rows = [
        beside_torchdiffeq("3→32→32→2, exact trace, 8 RK4 steps, batch 256", partial(likelihood, *exact)),
        beside_torchdiffeq("A hypernetwork of t, width 64, dopri5, batch 512", partial(likelihood, *hyper)),
    ]
    table("Flows, float32", BESIDE, rows)


def calls():
    def control(steps, odeint):
        def loss():
            field.torque = next(torques)
            return odeint(field, y0, times, method="rk4")[-1].square().sum()

        field, y0, times = Pendulum(), torch.tensor([1.0, 0.0]), 0.05 * torch.arange(steps + 1)
        torques = (np.sin(k).item() for k in itertools.count())
        return with_gradient(loss, [field.length])

    def timed(odeint):
        times = torch.linspace(0, 1, 11).requires_grad_()
        return with_gradient(
            lambda: odeint(narrow, y0, times, method="rk4").square().mean(), [times, *narrow.parameters()]
        )

    narrow, y0 = MLP(2, 32, 2), torch.randn(16, 2)
    spiral = Spiral().double(), torch.randn(1, 2).double(), torch.linspace(0, 1.5, 31).double()
    rows = [
        beside_torchdiffeq("One RK4 step of a pendulum, a new float in each call", partial(control, 1)),
        beside_torchdiffeq("… ten steps", partial(control, 10)),
        beside_torchdiffeq("2→32→2, batch 16, 10 RK4 steps, with a gradient for the times", timed),
        beside_torchdiffeq("The y³ module, batch 1, float64", lambda odeint: by_torch(odeint, *spiral)),
    ]
    table("Small calls", BESIDE, rows)
    solves = [
        by_torch(relode.odeint, spiral[0], torch.randn(n, 2).double(), spiral[2]) for n in range(30, 70)
    ]
    extra = statistics.median(first_call(solve)[1] - first_call(solve)[1] for solve in solves)
    print(f"\nA new batch size costs {1e3 * extra:.2f} ms.")


def by_diffrax(slope, method, end, y0, constants, rtol, atol):
    """For each row, under vmap if there are several, with a checkpoint for every step: its fastest setting."""

    def solution(constants, y0, steps):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, constants: jnp.stack(slope(y, constants))),
            method,
            t0=0.0,
            t1=end,
            dt0=None,
            y0=y0,
            args=constants,
            stepsize_controller=diffrax.PIDController(rtol=rtol, atol=atol),
            max_steps=steps,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=steps),
        )

    def solutions(constants, y0, steps):
        return (jax.vmap(solution, (0, 0, None)) if y0.ndim > 1 else solution)(constants, y0, steps)

    arguments = jnp.array(constants.detach().numpy()), jnp.array(y0.numpy())
    steps = int(jax.jit(lambda *given: solutions(*given, 4096).stats["num_steps"].max())(*arguments)) + 2
    function = jax.jit(jax.grad(lambda *given: jnp.square(solutions(*given, steps).ys).sum()))
    return lambda: [jax.block_until_ready(function(*arguments))]


def by_solve(slope, solver, end, y0, constants):
    def field(t, y):
        return torch.stack(slope(y.unbind(-1), constants), -1)

    return with_gradient(
        lambda: relode.solve(field, y0, [0, end], solver=solver)[-1].square().sum(), [constants]
    )


def stiff():
    def robertson(y, k):
        first, second = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
        return [-first, first - second, second]

    rates = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64, requires_grad=True)
    problem = 1000.0, torch.tensor([1.0, 0, 0], dtype=torch.float64), rates
    own = by_solve(robertson, relode.Adaptive("radau5", rtol=1e-6, atol=1e-10), *problem)
    peer = by_diffrax(robertson, diffrax.Kvaerno5(), *problem, rtol=1e-6, atol=1e-10)
    check_equal("Robertson", own(), peer(), tolerance=1e-3)
    best, other = race(own, peer)
    row = ["Robertson to t = 1,000, rtol 1e-6, atol 1e-10", figure(best), f"{figure(other / best)}×"]
    table("A stiff problem, float64", ["Work", "radau5, ms", "diffrax's Kvaerno5"], [row])


def samples(count=256):
    def van_der_pol(y, mu):
        return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]

    def by_torchode():
        term = torchode.ODETerm(lambda t, y: torch.stack(van_der_pol(y.unbind(-1), mu), -1))
        controller = torchode.IntegralController(term=term, **tolerances)
        solver = torchode.AutoDiffAdjoint(
            torchode.Dopri5(term), controller, backprop_through_step_size_control=False
        )
        span = torchode.InitialValueProblem(y0, t_start=y0.new_zeros(count), t_end=y0.new_full((count,), 20))
        return with_gradient(lambda: solver.solve(span).ys.square().sum(), [mu])

    mu = torch.linspace(0.1, 20, count, dtype=torch.float64).requires_grad_()
    y0, tolerances = torch.tensor([[2.0, 0]] * count, dtype=torch.float64), {"rtol": 1e-6, "atol": 1e-8}
    solvers = [relode.Adaptive(**tolerances, per_sample=own) for own in (True, False)]
    own, *peers = [by_solve(van_der_pol, solver, 20.0, y0, mu) for solver in solvers]
    peers += [by_torchode(), by_diffrax(van_der_pol, diffrax.Dopri5(), 20.0, y0, mu, **tolerances)]
    for peer in peers:
        check_equal("Van der Pol", own(), peer(), tolerance=1e-2)
    best, *others = race(own, *peers)
    row = [figure(best), *(f"{figure(other / best)}×" for other in others)]
    headers = ["per_sample, ms", "With shared steps", "torchode", "diffrax under vmap"]
    table("256 Van der Pol oscillators, μ from 0.1 to 20, to t = 20, rtol 1e-6, float64", headers, [row])


def choice():
    """Where `auto` chooses badly, the last column is well over 1."""
    times, rows = torch.linspace(0, 1, 5), []
    for dtype, w, batch in itertools.product(
        (torch.float32, torch.float64), (128, 256, 512, 768), (1, 8, 256)
    ):
        stats, arguments = relode.Stats(), (MLP(w // 8, w, w, w // 8).to(dtype), torch.randn(batch, w // 8))
        field, y0 = arguments[0], arguments[1].to(dtype)
        relode.solve(field, y0, times, solver=relode.FixedStep(), stats=stats)
        solves = {
            backend: by_torch(
                partial(relode.solve, solver=relode.FixedStep(), backend=backend), field, y0, times
            )
            for backend in ("fused", "torch")
        }
        check_equal(f"width {w}", *(solve() for solve in solves.values()), tolerance=1e-4)
        found = dict(zip(solves, race(*solves.values(), rounds=3), strict=True))
        loss = found[stats.backend] / min(found.values())
        rows.append([str(dtype)[6:], w, batch, *map(figure, found.values()), stats.backend, f"{loss:.2f}"])
    headers = ["Type", "w", "Batch", "Kernels, ms", "PyTorch, ms", "auto", "Over the faster"]
    table("w/8→w→w→w/8, 4 RK4 steps", headers, rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (wide, flows, calls, stiff, samples, choice)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        torch.manual_seed(0)
        parts[name]()
