"""State that a field keeps out of plain sight is never frozen at its first evaluation."""

import array
import datetime
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn

import relode

TIMES = torch.arange(6, dtype=torch.float64) / 5


def on_the_class():
    class Base(nn.Module):
        generator = np.random.default_rng(0)

    class Noisy(Base):
        def forward(self, t, y):
            return self.generator.normal() * y

    return Noisy()


def in_a_list_on_the_class():
    class Logging:
        seen = []  # noqa: RUF012

        def __call__(self, t, y):
            self.seen.append(1)
            return len(self.seen) * y

    return Logging()


def in_a_layer():
    layers = nn.ModuleList([nn.Tanh()])
    layers[0].generator = np.random.default_rng(0)
    return lambda t, y: layers[0].generator.normal() * y


def halving(holder):
    def field(t, y):
        holder[0] *= 0.5
        return float(holder[0]) * y

    return field


def counting(holder, read):
    holder.calls = 0

    def field(t, y):
        holder.calls += 1
        return read(holder) * y

    return field


def deep_in_a_long_list():
    cells = [SimpleNamespace(gain=1.0) for _ in range(2000)]

    def field(t, y):
        cells[3].gain *= 0.5
        return cells[3].gain * y

    return field


def through_a_bound_method():
    pop = list(range(99)).pop
    return lambda t, y: pop() / 99 * y


def through_a_partial():
    draw = partial(next, iter(range(99)))
    return lambda t, y: draw() * y


def imported_within():
    np.random.seed(0)

    def field(t, y):
        from numpy.random import rand

        return rand() * y

    return field


def by_a_name_in_a_variable():
    np.random.seed(0)
    name = "rand"
    return lambda t, y: getattr(np.random, name)() * y


class Slotted:
    __slots__ = ("__dict__", "calls")


class Listed(list):
    pass


FIELDS = {
    **{
        make.__name__: make
        for make in (on_the_class, in_a_list_on_the_class, in_a_layer, deep_in_a_long_list)
    },
    **{make.__name__: make for make in (through_a_bound_method, through_a_partial)},
    **{make.__name__: make for make in (imported_within, by_a_name_in_a_variable)},
    "long_list": lambda: halving([1.0] * 1000),
    "longer_list": lambda: halving([1.0] * 200_000),
    "long_dictionary": lambda: halving(dict.fromkeys(range(2000), 1.0)),
    "large_array": lambda: halving(np.ones(2_000_000)),
    "array_of_objects": lambda: halving(np.ones(2, dtype=object)),
    "compiled_array": lambda: halving(type("Numbers", (array.array,), {})("d", [1.0])),
    "getattr": lambda: counting(nn.Module(), lambda holder: getattr(holder, "CALLS".lower())),
    "renamed_getattr": lambda: counting(nn.Module(), lambda holder, get=getattr: get(holder, "calls")),
    "dictionary": lambda: counting(nn.Module(), lambda holder: holder.__dict__["calls"]),
    "vars": lambda: counting(nn.Module(), lambda holder: vars(holder)["calls"]),
    "attrgetter": lambda: counting(nn.Module(), lambda holder: operator.attrgetter("calls")(holder)),
    "slots": lambda: counting(Slotted(), lambda holder: holder.calls),
    "on_a_list": lambda: counting(Listed(), lambda holder: holder.calls),
    "on_a_tensor": lambda: counting(torch.ones(1), lambda holder: holder.calls),
    "on_a_function": lambda: counting(lambda: None, lambda holder: holder.calls),
}


@pytest.mark.parametrize("name", FIELDS)
def test_hidden_state_leaves_the_kernels_with_a_reason(name):
    y0, stats = torch.ones(2, dtype=torch.float64), relode.Stats()
    found = relode.odeint(FIELDS[name](), y0, TIMES, method="euler", stats=stats)
    torch.testing.assert_close(found, torchdiffeq.odeint(FIELDS[name](), y0, TIMES, method="euler"))
    assert (stats.backend, bool(stats.reason)) == ("torch", True)


def test_the_clock_is_a_side_effect():
    with pytest.raises(relode.InputError, match="calls now"):
        relode.odeint(lambda t, y: datetime.datetime.now().second * y, torch.ones(1), TIMES, backend="fused")


def test_a_counter_on_the_class_and_layers_found_by_name_stay_on_the_kernels():
    class Counted(nn.Module):
        calls, gain = 0, 0.5

        def forward(self, t, y):
            type(self).calls += 1
            return -self.gain * y

    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer0, self.layer1 = nn.Linear(2, 2), nn.Tanh()

        def forward(self, t, y):
            for index in range(2):
                y = getattr(self, f"layer{index}")(y)
            return y

    for field in (Counted(), Named()):
        relode.odeint(field, torch.ones(2), TIMES.float(), method="rk4", backend="fused")
    assert Counted.calls == 20


def test_threads_share_a_counter():
    field = counting(holder := nn.Module(), lambda _: -1)

    def work(_):
        for _ in range(40):
            relode.odeint(field, torch.ones(800, 2), TIMES.float(), method="rk4", backend="fused")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert holder.calls == 4 * 40 * 20


@pytest.mark.parametrize("width", [21, 22, 23])
def test_threads_that_meet_a_new_field_together_agree(width):
    net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2)).requires_grad_(False)
    y0, together = torch.randn(64, 2), threading.Barrier(4)

    def work(_):
        together.wait()
        return relode.odeint(
            lambda t, y: net(y), y0, TIMES.float(), method="rk4", options={"step_size": 2e-4}
        )

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(work, range(4))
    assert all(torch.equal(first, other) for other in others)


def test_a_compiled_layer_does_not_have_the_recorder_compiled():
    graphs = []
    layer = torch.compile(nn.Linear(2, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    arguments = lambda t, y: layer(y), torch.ones(3, 2), TIMES.float()
    found = relode.odeint(*arguments, method="rk4")
    assert all(any("linear" in str(node.target) for node in graph.graph.nodes) for graph in graphs)
    assert len(graphs) <= 2  # with a gradient for the state, and without
    torch.testing.assert_close(found, torchdiffeq.odeint(*arguments, method="rk4"))
