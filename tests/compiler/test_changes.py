"""What changes between solves, or within the first call, is followed without a stale graph and without a new one."""

import random

import numpy as np
import pytest
import torch
from recorded_fields import INNER_GRADIENTS, LAYERS, WIDTH, Weights, assert_backends_agree
from torch import nn
from torch.nn import functional as F

import relode
from relode import FixedStep, solve
from relode.compiler.tracing import analyses


@pytest.fixture
def lowerings(monkeypatch):
    """Gets an entry for each graph that is made."""
    made, lower = [], analyses.lower
    monkeypatch.setattr(analyses, "lower", lambda *arguments: made.append(1) or lower(*arguments))
    return made


def assigned(m, t, y):
    slope = torch.full_like(y, m.number)
    slope[..., 0] = m.number
    return slope * y


NUMBERS = {
    "operands": lambda m, t, y: m.number * y.sin() - m.number + y / (3 + m.number),
    "alpha": lambda m, t, y: torch.add(y, y.cos(), alpha=m.number),
    "choices": lambda m, t, y: torch.where(y > m.number, y, m.number).clamp(max=m.number + 1),
    "activations": lambda m, t, y: F.leaky_relu(y, m.number) + F.softplus(y, 2 + m.number),
    "an exponent": lambda m, t, y: (1 + y * y) ** (m.number / 7 + 0.01),
    "filled": assigned,
    "in a tensor": lambda m, t, y: y * torch.tensor([m.number] * WIDTH, dtype=y.dtype),
    "in an array": lambda m, t, y: y * torch.as_tensor(np.array([float(m.number)] * WIDTH)),
}


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("numbers", [(0.3, 0.0, 1.0, -0.5), (2, 0, 1)], ids=["floats", "integers"])
def test_a_python_number_is_data(name, numbers, lowerings):
    field, y0 = Weights(NUMBERS[name], ()).double(), torch.randn(3, WIDTH).double()
    for field.number in numbers:
        assert_backends_agree(field, y0)
    assert len(lowerings) <= 1


@pytest.mark.parametrize(
    "function",
    [
        lambda m, t, y: y**m.number,
        lambda m, t, y: y.roll(m.number, -1),
        lambda m, t, y: y * y[:, m.number, None],
    ],
    ids=["power", "shift", "place"],
)
def test_a_number_that_shapes_the_graph_has_one_for_each_value(function, lowerings):
    field, y0 = Weights(function, ()).double(), torch.rand(3, WIDTH).double()
    for field.number in (1, 2, 3, 2, 1):
        assert_backends_agree(field, y0)
    assert len(lowerings) <= 3


def test_a_field_that_needs_ever_new_graphs_goes_to_pytorch():
    y0, stats = torch.randn(2, 30).double(), relode.Stats()
    for shift in range(analyses.MOST_GRAPHS + 1):
        solve(lambda t, y, shift=shift: -y.roll(shift, 1), y0, [0, 1], solver=FixedStep(steps=2), stats=stats)
    assert "changes from solve to solve" in stats.reason


INDICES = {
    "rows of a table": lambda m, t, y: y * m.table[m.rows],
    "rows of a moving table": lambda m, t, y: y * (m.table * t.sin() * m.k)[m.rows],
    "selected": lambda m, t, y: y * (m.table * t).index_select(0, m.rows),
    "columns": lambda m, t, y: y[:, m.rows[:WIDTH] % WIDTH].sin(),
    "gathered": lambda m, t, y: y * y.gather(1, m.rows[:, None] % WIDTH),
    "an entry of each row": lambda m, t, y: y * y[torch.arange(5), m.rows % WIDTH, None],
    "neighbours": lambda m, t, y: y[m.rows % 5] - y,
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_tensor_that_changes_becomes_data(name, lowerings):
    field, y0 = Weights(INDICES[name], ()).double(), torch.randn(5, WIDTH).double()
    for _ in range(5):
        field.rows = torch.randint(6, (5,))
        assert_backends_agree(field, y0)
    assert len(lowerings) <= 2


def test_a_changed_index_out_of_range_still_raises():
    field, y0 = Weights(lambda m, t, y: y[:, m.rows].cos(), ()), torch.randn(3, WIDTH)
    for rows in ([0, 1, 2, 3], [3, 1, 2, -1]):
        field.rows = torch.tensor(rows)
        solve(field, y0, [0, 1])
    field.rows = torch.tensor([0, 1, 2, 4])
    with pytest.raises(IndexError):
        solve(field, y0, [0, 1])


@pytest.mark.parametrize("seed", range(24))
def test_random_fields_are_right_at_one_batch_size_after_another(seed):
    draw = random.Random(seed)
    first, second = draw.choices(list((LAYERS | INNER_GRADIENTS).values()), k=2)
    for batch in draw.sample([2, 3, 4, 5, 8, 9], 3):
        field = Weights(lambda m, t, y: first(m, t, y).tanh() * second(m, t, y).tanh(), (batch,)).double()
        assert_backends_agree(field, torch.randn(batch, WIDTH).double())


def silenced(m, t, y):
    slope = y.clone()
    slope[:4] = 0
    return slope


@pytest.mark.parametrize(
    "function",
    [
        silenced,
        lambda m, t, y: y.roll(4, 0),
        lambda m, t, y: y.triu(-4),
        lambda m, t, y: y * t.expand(len(y)).sum(),
        lambda m, t, y: y / len(y),
        lambda m, t, y: torch.cat([y[:4], 2 * y[4:]]),
        lambda m, t, y: y * torch.arange(len(y), dtype=y.dtype)[:, None],
    ],
)
def test_a_field_that_counts_its_rows_is_right_at_another_batch_size(function):
    for batch in (4, 8, 3):
        assert_backends_agree(Weights(function, ()).double(), torch.randn(batch, WIDTH).double())


def test_a_new_batch_size_needs_no_new_graph(lowerings):
    net = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 2)).double()

    def field(t, state):
        z = state[0].view(len(context), 2)
        slope = net(torch.cat([z, t.expand(len(z), 1), context], 1))
        return slope, slope.square().sum(1)

    for batch in (5, 6, 33, 2):
        context, y0 = (
            torch.randn(batch, 1).double().requires_grad_(),
            (torch.randn(batch, 2).double(), torch.zeros(batch).double()),
        )
        ends = [solve(field, y0, [0, 1], backend=backend)[1][-1] for backend in ("fused", "torch")]
        torch.testing.assert_close(*((end, *torch.autograd.grad(end.sum(), context)) for end in ends))
    assert len(lowerings) == 1


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
def test_a_flattened_batch_is_still_a_batch(shape):
    """As one sample it would be too large."""
    net, batch = (
        nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 3)).double(),
        1500,
    )

    def with_costs(t, y):
        slope = net(y.view(-1)[: 3 * batch].view(batch, 3))
        return torch.cat([slope.view(-1), slope.square().sum(1)]).view(shape)

    for field, width in ((lambda t, y: net(y.view(-1, 3)).view(shape), 3), (with_costs, 4)):
        y0 = torch.randn(batch * width).double().view(shape)
        ends = [solve(field, y0, [0, 1], solver=FixedStep(), backend=each)[-1] for each in ("fused", "torch")]
        torch.testing.assert_close(*((end, *torch.autograd.grad(end.sum(), net[0].weight)) for end in ends))


class Hutchinson(nn.Module):
    """Draws its noise in the first call of each solve, and counts in a tensor."""

    def __init__(self):
        super().__init__()
        self.net, self.noise = nn.Sequential(nn.Linear(3, 8), nn.Softplus(), nn.Linear(8, 2)), None
        self.register_buffer("count", torch.tensor(0.0))

    def forward(self, t, state):
        z = state[0]
        self.count += 1
        if self.noise is None:
            self.noise = torch.randn_like(z)
        with torch.set_grad_enabled(True):
            z.requires_grad_(True), t.requires_grad_(True)
            slope = self.net(torch.cat([z, torch.ones_like(z[:, :1]) * t], 1))
            pulled = torch.autograd.grad(slope, z, self.noise, create_graph=True)[0]
        return slope, -(pulled * self.noise).view(len(z), -1).sum(1, keepdim=True)


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
def test_a_field_may_draw_its_noise_in_its_first_call(function):
    field, y0, results = Hutchinson().double(), (torch.randn(9, 2).double(), torch.zeros(9, 1).double()), []
    for backend in ("fused", "torch"):
        torch.manual_seed(1)
        field.noise, _ = None, field.count.zero_()
        _, change = getattr(relode, function)(
            field, y0, torch.linspace(0, 1, 4).double(), method="rk4", backend=backend
        )
        count, gradient = field.count.item(), torch.autograd.grad(change.sum(), field.net[0].weight)
        results.append((change, count, gradient, field.noise, torch.rand(1)))
    torch.testing.assert_close(*results)


class Later(nn.Module):
    """Sets itself up, and from its second call on has a side effect."""

    def __init__(self, effect):
        super().__init__()
        self.effect, self.start, self.log, self.total = effect, None, [], torch.zeros(())

    def forward(self, t, y):
        if self.start is None:
            self.start = y.clone()
        else:
            self.effect(self, y)
        return self.start * self.total.cos() - y


@pytest.mark.parametrize(
    "effect",
    [
        lambda m, y: m.log.append(1),
        lambda m, y: print("called"),
        lambda m, y: m.total.add_(y.sum()),
        lambda m, y: m.start.mul_(0.9),
        lambda m, y: setattr(m, "start", m.start * 0.9),
        lambda m, y: torch.rand(1),
        lambda m, y: np.random.rand(),
    ],
)
def test_looking_at_a_second_call_leaves_no_trace(effect, capsys):
    results, stats = [], relode.Stats()
    for backend in ("auto", "torch"):
        torch.manual_seed(0), np.random.seed(0)
        field = Later(effect)
        states = solve(field, torch.ones(2), [0, 1], solver=FixedStep(steps=2), backend=backend, stats=stats)
        drawn = torch.rand(1).item(), np.random.rand()
        results.append((states.tolist(), field.log, field.total.item(), drawn, capsys.readouterr().out))
        assert stats.backend == "torch"
    assert results[0] == results[1]


@pytest.mark.parametrize("gradient", ["direct", "adjoint"])
def test_typed_equations_within_a_field_run_on_the_kernels(gradient):
    equations, net = (
        relode.Equations("x' = v * t; v' = u - k * sin(x) + net(v)\nk ~ 2"),
        nn.Linear(2, 1).double(),
    )
    nn.init.normal_(equations.net1)

    def found(backend, batch):
        y0 = torch.linspace(-1, 1, 2 * batch).double().view(batch, 2)
        options = {"solver": FixedStep("rk4", 8), "gradient": gradient, "backend": backend}
        end = solve(lambda t, y: equations(t, y, net(y)) - y, y0, [0, 1], **options)[-1]
        return end, torch.autograd.grad(end.square().sum(), [*equations.parameters(), *net.parameters()])

    for batch in (5, 9, 1):
        torch.testing.assert_close(found("fused", batch), found("torch", batch))
