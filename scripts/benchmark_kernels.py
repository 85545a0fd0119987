"""Time relode's solves beside torchdiffeq, torchode, diffrax and lax.scan, and print Markdown tables.

Needs the `benchmark` extra and an idle Linux machine; takes about 90 seconds. Everything is
float64, and on one core. A time is the best of several rounds in which the
contenders take turns. Name parts to run only those: gradients, jacobian, scaling, checkpoint.
"""

import os
import sys
import tempfile

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # before any library counts the cores
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler announces every start and stop
# An empty cache, so that relode's compile time is measured like the others'.
CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("NUMBA_CACHE_DIR", CACHE.name)

# ruff: noqa: E402
import time
from functools import partial
from itertools import accumulate

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdiffeq
import torchode
from tabulate import tabulate
from torch import nn
from torchode.single_step_methods.runge_kutta import ButcherTableau, ExplicitRungeKutta

import relode
from relode.ode.arguments import make_scheme, read_times
from relode.ode.derivatives.jacobians import trajectory_jacobian

# The 3/8 rule, which is rk4 in relode and torchdiffeq. The other libraries take it as a tableau.
FRACTIONS, ROWS, WEIGHTS = [1 / 3, 2 / 3, 1], [[1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]


class Work:
    """The loss Σ y² over `outputs` times after the first, with `steps` steps in all."""

    def __init__(self, name, field, samples, method, steps, outputs=1):
        self.name, self.field, self.method, self.steps = name, field, method, steps
        self.y0 = torch.randn(samples, field.chain.state)
        self.times = torch.linspace(0, 1, outputs + 1)
        self.solver = relode.FixedStep(method, steps // outputs)
        self.weights = [weight.detach()[0] for weight in field.parameters()]


def mlp(samples=1, hidden=50, steps=30, outputs=30):
    name = f"2→{hidden}→2 field, RK4, {steps} steps, one trajectory"
    return Work(name, relode.MLPField(2, [hidden]), samples, "rk4", steps, outputs)


def layer(width, samples=1024, steps=32):
    name = f"Layer field, width {width}, {samples:,} points, {steps:,} Euler steps"
    return Work(name, relode.LayerField(width), samples, "euler", steps)


class Module(nn.Module):
    """The field as a user of torchdiffeq or torchode writes it."""

    def __init__(self, weights):
        super().__init__()
        layers = [nn.Linear(*reversed(matrix.shape)) for matrix in weights[::2]]
        self.net = nn.Sequential(layers[0], nn.Tanh(), *layers[1:])
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights), self.parameters())

    def forward(self, t, y):
        return self.net(y)


def jax_field(t, y, weights):
    hidden = jnp.tanh(y @ weights[0].T + weights[1])
    return hidden @ weights[2].T + weights[3] if weights[2:] else hidden


def with_gradient(loss, weights):
    return lambda: torch.autograd.grad(loss(), weights)


def by_relode(work, **options):
    def loss():
        return relode.solve(work.field, work.y0, work.times, solver=work.solver, **options)[1:].square().sum()

    return with_gradient(loss, list(work.field.parameters()))


def by_torchdiffeq(work):
    field, options = Module(work.weights), {}
    if work.solver.steps > 1:
        options = {"step_size": 1 / work.steps}

    def loss():
        return (
            torchdiffeq.odeint(field, work.y0, work.times, method=work.method, options=options)[1:]
            .square()
            .sum()
        )

    return with_gradient(loss, list(field.parameters()))


class TorchodeRK4(ExplicitRungeKutta):
    def __init__(self, term):
        tableau = ButcherTableau.from_lists(c=[0, *FRACTIONS], a=[[], *ROWS], b=WEIGHTS, b_err=[0.0] * 4)
        super().__init__(term, tableau)

    def convergence_order(self):
        return 4

    def build_interpolation(self, data):
        return torchode.interpolation.ThirdOrderPolynomialInterpolation.from_k(
            data.t0, data.dt, data.y0, data.y1, data.k
        )


def by_torchode(work):
    term = torchode.ODETerm(Module(work.weights))
    method = TorchodeRK4(term) if work.method == "rk4" else torchode.Euler(term)
    solver = torchode.AutoDiffAdjoint(method, torchode.FixedStepController())
    times, size = work.times.expand(len(work.y0), -1), torch.full((len(work.y0),), 1 / work.steps)
    if len(work.times) > 2:
        problem = torchode.InitialValueProblem(
            work.y0, t_eval=times[:, 1:], t_start=times[:, 0], t_end=times[:, -1]
        )
    else:
        problem = torchode.InitialValueProblem(work.y0, t_start=times[:, 0], t_end=times[:, -1])
    return with_gradient(lambda: solver.solve(problem, dt0=size).ys.square().sum(), list(term.parameters()))


class DiffraxRK4(diffrax.AbstractERK):
    tableau = diffrax.ButcherTableau(
        c=np.array(FRACTIONS),
        b_sol=np.array(WEIGHTS),
        b_error=np.zeros(4),
        a_lower=tuple(np.array(row, float) for row in ROWS),
    )
    interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 4


def diffrax_states(work, weights, y0):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(jax_field),
        DiffraxRK4() if work.method == "rk4" else diffrax.Euler(),
        t0=0.0,
        t1=1.0,
        dt0=1 / work.steps,
        y0=y0,
        args=weights,
        saveat=diffrax.SaveAt(steps=True) if len(work.times) > 2 else diffrax.SaveAt(t1=True),
        max_steps=work.steps,
        # A checkpoint for every step, so that nothing is computed twice: its fastest setting.
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=work.steps),
    ).ys


def scanned_states(work, weights, y0):
    h, f = 1 / work.steps, partial(jax_field, None, weights=weights)

    def step(y, _):
        k1 = f(y)
        if work.method == "euler":
            y = y + h * k1
        else:
            k2 = f(y + h / 3 * k1)
            k3 = f(y + h * (k2 - k1 / 3))
            y = y + h / 8 * (k1 + 3 * (k2 + k3) + f(y + h * (k1 - k2 + k3)))
        return y, y if len(work.times) > 2 else None

    last, every = jax.lax.scan(step, y0, length=work.steps)
    return last if every is None else every


def jitted(function, work):
    function, arguments = (
        jax.jit(function),
        jax.tree.map(lambda x: jnp.array(x.detach().numpy()), (work.weights, work.y0)),
    )
    return lambda: jax.block_until_ready(function(*arguments))


def by_jax(states, work):
    return jitted(jax.grad(lambda weights, y0: jnp.square(states(work, weights, y0)).sum()), work)


def first_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def race(*functions, rounds=5, seconds=0.1):
    """The best time of each, in milliseconds. The functions have been called before."""
    best = [np.inf] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                best[index] = min(best[index], 1e3 * first_call(function)[1])
    return best


def check_equal(name, found, expected, tolerance=1e-9):
    found, expected = (
        np.concatenate([np.asarray(part).ravel() for part in parts]) for parts in (found, expected)
    )
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        sys.exit(f"{name} differs from relode by {error:.1e}.")
    return error


def peak_memory(function):
    """The most that PyTorch's allocator, which also serves the kernels, holds during a call, in MB."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6
    )


def figure(value):
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def table(title, headers, rows):
    print(f"\n### {title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def gradients():
    peers = {
        "relode, backend=torch": partial(by_relode, backend="torch"),
        "torchdiffeq": by_torchdiffeq,
        "torchode": by_torchode,
        "diffrax": partial(by_jax, diffrax_states),
        "lax.scan": partial(by_jax, scanned_states),
    }
    rows, first_calls = [], []
    for work in (mlp(), *map(layer, (3, 8, 32, 128))):
        stats = relode.Stats()
        functions = [by_relode(work, stats=stats), *(peer(work) for peer in peers.values())]
        results, seconds = zip(*map(first_call, functions), strict=True)
        error = max(
            check_equal(name, result, results[0]) for name, result in zip(peers, results[1:], strict=True)
        )
        own, *others = race(*functions)
        cells = [f"{figure(other)} ({figure(other / own)}×)" for other in others]
        rows.append([work.name, f"{figure(own)} ({stats.backend})", *cells, f"{error:.0e}"])
        first_calls.append([work.name, *(f"{seconds[index]:.2f}" for index in (0, -2, -1))])
    title = "Loss and gradient, in ms, and as a multiple of relode's time"
    table(title, ["Work", "relode", *peers, "Gradients differ by"], rows)
    title = "The first call, in s. relode compiles once for a machine, and JAX for each shape and process"
    table(title, ["Work", "relode", "diffrax", "lax.scan"], first_calls)


def jacobian():
    work = mlp(samples=64, hidden=8, steps=256, outputs=256)
    scheme = make_scheme(work.field, work.y0, read_times(work.times, work.y0), work.solver, None)
    each = jax.vmap(jax.jacfwd(partial(scanned_states, work), argnums=(0, 1)), in_axes=(None, 0))
    functions = lambda: trajectory_jacobian(scheme, work.y0, 2)[1], jitted(each, work)
    (own, own_first), (blocks, other_first) = map(first_call, functions)
    other = np.concatenate([block.reshape(64, 256, 2, -1) for block in jax.tree.leaves(blocks)], axis=-1)
    check_equal("jax.jacfwd", [other], [own[:, 1:]])
    own, other = race(*functions)
    table(
        "Dense Jacobian of 64 windows of 256 RK4 steps, 2 states and 8 hidden units",
        ["", "Time (ms)", "First call (s)"],
        [
            ["relode", figure(own), f"{own_first:.2f}"],
            ["jax.jacfwd, jitted", f"{figure(other)} ({figure(other / own)}×)", f"{other_first:.2f}"],
        ],
    )


def scaling():
    works = layer(8), layer(8, samples=10_240), layer(8, steps=320)
    functions = [by_relode(work) for work in works]
    functions[0]()
    sizes, times = [peak_memory(function) for function in functions], race(*functions)
    rows = [
        [work.name, f"{figure(ms)} ({ms / times[0]:.1f}×)", f"{figure(size)} ({size / sizes[0]:.1f}×)"]
        for work, ms, size in zip(works, times, sizes, strict=True)
    ]
    table("Ten times the samples or the steps", ["Work", "Time (ms)", "Peak memory (MB)"], rows)


def checkpoint():
    work, rows = layer(8, steps=1024), []
    for backend in ("fused", "torch"):
        functions = [by_relode(work, backend=backend, gradient=mode) for mode in ("direct", "checkpoint")]
        error = check_equal("checkpoint", *(function() for function in functions), tolerance=1e-12)
        (full, kept), (direct, again) = map(peak_memory, functions), race(*functions)
        sizes = figure(full), f"{figure(kept)} ({kept / full:.3f}×)"
        rows.append(
            [backend, *sizes, figure(direct), f"{figure(again)} ({again / direct:.2f}×)", f"{error:.0e}"]
        )
    headers = [
        "Backend",
        "direct (MB)",
        "checkpoint (MB)",
        "direct (ms)",
        "checkpoint (ms)",
        "Gradients differ by",
    ]
    table(f"Checkpoints. {work.name}", headers, rows)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (gradients, jacobian, scaling, checkpoint)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
