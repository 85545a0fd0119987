"""Integers, masks, tables, other dtypes and Python state give PyTorch's values, on the kernels or off them."""

import math
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn

import relode

WIDTH = 3


class Field(nn.Module):
    """The sum of `terms`, each a function of the module, the time and the state."""

    def __init__(self, *terms, dtype=torch.float64):
        super().__init__()
        self.terms, self.calls, self.past = terms, 0, [1.0] * 2000
        self.k = nn.Parameter(torch.tensor(0.7, dtype=dtype))
        self.table, self.is_on = torch.linspace(-1, 1, 40, dtype=dtype), torch.arange(40) % 3 == 0
        self.stamps = torch.arange(40) + 2**24
        self.other = (torch.arange(8, dtype=torch.float64) / 10).to(
            torch.float32 if dtype == torch.float64 else torch.float64
        )

    def forward(self, t, y):
        return sum(term(self, t, y) for term in self.terms) - self.k * y


def stored(m, t, y):
    counts = (10 * t).long() * torch.ones(WIDTH, dtype=torch.int64)
    counts[0] = 2.7
    return counts * y.cos() / 10


def flagged(m, t, y):
    flags = y > 0
    flags[..., 0] = 2
    return flags * y.cos()


def fading(m, t, y):
    m.past[0] *= 0.9
    return m.past[0] * y


def counting(m, t, y):
    m.calls += 1
    return getattr(m, "CALLS".lower()) * y / 100


def pair_forces(m, t, y):
    gaps = y[..., :, None] - y[..., None, :]
    return (gaps * (1 + gaps**2 + torch.diag(y.new_full((WIDTH,), math.inf))) ** -4).sum(-1)


# These stay on the kernels.
KEPT = {
    "a count": lambda m, t, y: ((10 * t).long() * 3 % 7 - (y > 0).sum(-1, keepdim=True)) * y.sin() / 5,
    "a floor division": lambda m, t, y: ((10 * t).int() - 4) // 3 * y.cos(),
    "a table": lambda m, t, y: m.table[(10 * t).long() - 5] * y,
    "a table of flags": lambda m, t, y: torch.where(m.is_on[(10 * t).long()], y.sin(), y.cos()),
    "a mask": lambda m, t, y: y.masked_fill((y > 0.5) & ~(t < 0.3), 0.25),
    "a NaN beside the entry": lambda m, t, y: torch.stack([(0.5 - t).sqrt().expand_as(y), -y])[
        (t > 0.45).long()
    ],
    "a masked softmax": lambda m, t, y: y.masked_fill(t > 0.4, torch.finfo(y.dtype).min).softmax(-1),
    "a masked maximum": lambda m, t, y: (
        y.masked_fill(t > 0.4, torch.finfo(y.dtype).min).amax(-1, True).clamp(-1)
    ),
    "a maximum that ties": lambda m, t, y: y * (0 * y + 0.1 == (0 * y + 0.1).amax(-1, keepdim=True)),
    "an infinite diagonal": pair_forces,
    "a running sum": lambda m, t, y: y.cumsum(-1).sin(),
}
# These may leave them.
DOUBTFUL = {
    "a clock": lambda m, t, y: (((10 * t).long() + 1_700_000_000) % 86400 - 80000) * y.cos() / 10,
    "a product that grows": lambda m, t, y: ((10 * t).long() * 5_000_001 % 7) * y.cos() / 10,
    "a product past 2⁵³": lambda m, t, y: (((10 * t).long() * 2**30 + 1) * (2**26 + 1) % 3) * y.cos(),
    "an overflow": lambda m, t, y: ((10 * t).int() * 2**29 > 0) * y.cos(),
    "large stamps": lambda m, t, y: (m.stamps[(10 * t).long()] % 2) * y.cos(),
    "a negative power": lambda m, t, y: 2 ** (2 - (10 * t).long()) * y.cos(),
    "edges of another dtype": lambda m, t, y: (t >= m.other).sum() * y.cos() / 10,
    "a search in another dtype": lambda m, t, y: torch.bucketize(t, m.other) * y.cos() / 10,
    "a fraction stored as an integer": stored,
    "a number stored as a flag": flagged,
    "a long list": fading,
    "a counter read by name": counting,
}


def outcome(odeint, terms, y0, **options):
    field, y0 = Field(*terms, dtype=y0.dtype), y0.clone().requires_grad_()
    states = odeint(field, y0, torch.arange(9, dtype=y0.dtype) / 10, method="euler", **options)
    return states, *torch.autograd.grad(states.sin().sum(), [y0, field.k]), field.calls, field.past[0]


def assert_as_in_torchdiffeq(terms, y0, **options):
    slack = 1e-4 if y0.dtype == torch.float32 else 1e-11
    found, expected = outcome(relode.odeint, terms, y0, **options), outcome(torchdiffeq.odeint, terms, y0)
    torch.testing.assert_close(found, expected, rtol=slack, atol=slack)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("name", KEPT | DOUBTFUL)
def test_each_term_gives_pytorchs_states_and_gradients(name, dtype):
    backend = "fused" if name in KEPT else "auto"
    assert_as_in_torchdiffeq([(KEPT | DOUBTFUL)[name]], torch.randn(4, WIDTH, dtype=dtype), backend=backend)


@pytest.mark.parametrize("seed", range(16))
def test_random_sums_of_them_do_too(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    terms = draw.choices(list(KEPT.values()), k=2) + draw.choices(list(DOUBTFUL.values()), k=seed % 2)
    shape, dtype = draw.choice([(), (1,), (5,), (2, 3)]), draw.choice([torch.float32, torch.float64])
    assert_as_in_torchdiffeq(terms, torch.randn(*shape, WIDTH, dtype=dtype))


def test_a_solve_that_begins_again_in_pytorch_counts_once():
    def term(m, t, y):
        m.calls += 1
        return DOUBTFUL["a product that grows"](m, t, y)

    stats = relode.Stats()
    assert (
        outcome(relode.odeint, [term], torch.ones(WIDTH), stats=stats)[-2] == stats.forward_evaluations == 8
    )
    assert "an integer that its floats cannot hold" in stats.reason


@pytest.mark.parametrize("method", ["euler", "dopri5"])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_index_out_of_range_raises(method, sign):
    is_on = torch.tensor([True, False, False, False])

    def heater(t, y):
        return torch.where(is_on[sign * t.long()], 1.0, 0.0) + 0 * y

    with pytest.raises(IndexError):
        relode.odeint(heater, torch.ones(1), torch.arange(9.0), method=method)


def test_a_lazy_layer_is_made_at_its_first_call():
    layer, y0, times = nn.LazyLinear(2), torch.ones(3, 2), torch.tensor([0.0, 1.0])
    found = relode.odeint(lambda t, y: layer(y), y0, times, method="rk4")
    torch.testing.assert_close(found, torchdiffeq.odeint(lambda t, y: layer(y), y0, times, method="rk4"))


@pytest.mark.parametrize(
    "field",
    [
        lambda t, y: -y.cumsum(-1) / len(y),
        lambda t, y: -torch.einsum("i,j->i", y, y) / len(y),
        lambda t, y: torch.searchsorted(y.detach(), y) / -len(y) * y,
        lambda t, y: -y[(y * len(y)).long() // 2],
    ],
    ids=["cumsum", "einsum", "searchsorted", "table"],
)
def test_a_graph_that_would_grow_with_the_square_of_the_state_is_never_built(field):
    y0, times = torch.linspace(0, 0.9, 8000, dtype=torch.float64), torch.tensor([0, 0.1], dtype=torch.float64)
    tracemalloc.start()
    found = relode.odeint(field, y0, times, method="euler")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch.testing.assert_close(found, torchdiffeq.odeint(field, y0, times, method="euler"))
    assert peak < np.dtype(np.int64).itemsize * len(y0) ** 2 / 4
