"""Time a loss and its gradient on one thread and on two, and print a Markdown table.

Needs an idle machine with two cores; takes about half a minute. It is a script of its own because OpenMP counts the
cores as it loads, and the other benchmarks keep to one. A time is the best of several rounds.
"""

import time
from functools import partial

import torch
from harness import show
from torch import nn

import relode

ROUNDS, SECONDS = 8, 0.2


def layer(width, samples):
    field, y0 = relode.LayerField(width).double(), torch.randn(samples, width).double()
    solve = partial(relode.solve, field, y0, [0, 1], solver=relode.FixedStep("euler", 32))
    return f"Layer field, width {width}, {samples:,} points, 32 Euler steps, float64", field, solve


def spiral(gradient):
    net, y0 = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2)), torch.randn(1024, 2)
    options = {"solver": relode.Adaptive(rtol=1e-6, atol=1e-8), "gradient": gradient}
    solve = partial(relode.solve, lambda t, y: net(y**3), y0, torch.linspace(0, 1.5, 31), **options)
    return f"2→50→2 on y³, batch 1,024, dopri5, {gradient}, float32", net, solve


def wide(gradient):
    net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
    options = {"solver": relode.Adaptive(rtol=1e-6, atol=1e-8), "gradient": gradient}
    solve = partial(relode.solve, lambda t, y: net(y), torch.randn(1024, 8), [0, 5], **options)
    return f"8→64→64→8, batch 1,024, dopri5, {gradient}, float32", net, solve


def milliseconds(threads, field, solve):
    torch.set_num_threads(threads)
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        torch.autograd.grad(solve().square().mean(), list(field.parameters()))
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = []
    adaptive = [work(gradient) for work in (spiral, wide) for gradient in ("direct", "adjoint")]
    for name, *work in (layer(8, 16_384), layer(32, 4096), *adaptive):
        rounds = [[milliseconds(threads, *work) for threads in (1, 2)] for _ in range(ROUNDS)]
        one, two = map(min, zip(*rounds, strict=True))
        rows.append([name, f"{one:.3g}", f"{two:.3g}", f"{one / two:.2f}×"])
    show("Threads", ["Work", "One (ms)", "Two (ms)", "Gain"], rows)
