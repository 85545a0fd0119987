"""Fields that use every kind of operation, and their comparison on the two engines."""

import torch
from torch import nn
from torch.nn import functional as F

from relode import FixedStep, solve

WIDTH = 4


class Weights(nn.Module):
    """The field `function(self, t, y)`, with tensors of every kind for it to use."""

    def __init__(self, function, batch):
        super().__init__()
        self.function = function
        self.inner, self.outer, self.norm = nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH), nn.LayerNorm(WIDTH)
        self.A, self.v, self.k = (
            nn.Parameter(torch.randn(shape) / 2) for shape in ((WIDTH, WIDTH), WIDTH, ())
        )
        self.context = nn.Parameter(torch.randn(*batch, WIDTH))
        self.register_buffer("table", torch.randn(6, WIDTH))
        self.register_buffer("edges", torch.linspace(-0.1, 1.1, 6))
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.order, self.mask = torch.tensor([2, 0, 3, 3]), torch.tensor([True, False, False, True])

    def forward(self, t, y):
        return self.function(self, t, y)


def assigned(m, t, y):
    slope = torch.zeros_like(y)
    slope[..., 0] = y[..., 1] * m.k
    first = slope[..., :2]
    slope[..., 1:3] = y[..., 2:] ** 2
    first += t
    slope[..., m.mask] *= 0.5
    slope[..., -1].add_(first[..., 0] * 1)
    return slope


def matrix_of_parameters(m, t, y):
    matrix = torch.eye(WIDTH, dtype=y.dtype)
    matrix[0, 1], matrix[1, 0] = m.k, -m.k * t
    return y @ matrix


def hamiltonian(m, t, y):
    with torch.enable_grad():
        y = y if y.requires_grad else y.detach().requires_grad_()
        energy = m.outer(F.softplus(m.inner(y))).square().sum()
        return torch.autograd.grad(energy, y, create_graph=True)[0].roll(2, -1)


def divergence(m, t, y):
    with torch.enable_grad():
        y.requires_grad_(True)
        part = y[..., :2]
        value = torch.tanh(part @ m.A[:2]) + y
        (product,) = torch.autograd.grad(value, part, m.table[0].expand_as(value), create_graph=True)
    return value + product.sum(-1, keepdim=True)


def without_gradient(m, t, y):
    with torch.no_grad():
        gain = torch.sigmoid(y * m.k)
    return gain * y


def look_up(m, t, y):
    index = torch.searchsorted(m.edges, t) - 1
    share = (t - m.edges[index]) / (m.edges[index + 1] - m.edges[index])
    return torch.lerp(m.table[index], m.table[index + 1], share) * y + m.A[:, (t * 3.5).long()]


# Each keeps the shape, and treats every sample alone.
LAYERS = {
    "linear": lambda m, t, y: m.outer(torch.tanh(m.inner(y))),
    "matmul": lambda m, t, y: (
        y @ m.A.T - torch.matmul(m.A, y[..., None]).squeeze(-1) / 3 + (y @ m.v)[..., None]
    ),
    "arithmetic": lambda m, t, y: 1 - y * m.v / (2 + y * y) + m.k.exp() * t - 3 / (2 + y.cos()),
    "powers": lambda m, t, y: y**3 / 9 + (1 + y**2) ** -1.5 + (y.abs() + 1) ** m.k + 2**y / 4 + y.pow(0),
    "roots": lambda m, t, y: (
        torch.sqrt(y.square() + 1) * y.sign() + torch.rsqrt(y.exp() + 1) + torch.log1p(y * y)
    ),
    "sums": lambda m, t, y: y.sum(-1, keepdim=True) / 4 - y.mean(dim=-1).unsqueeze(-1) * y.cumsum(-1) / 4,
    "extremes": lambda m, t, y: (
        torch.max(y, m.v) + y.amin(-1, keepdim=True) - torch.minimum(y, y.flip(-1)) / 2
    ),
    "norms": lambda m, t, y: (
        y / (1 + y.norm(dim=-1, keepdim=True)) + F.softmax(y, -1) + y.tanh().prod(-1, True)
    ),
    "slices": lambda m, t, y: torch.cat([y[..., 2:], -y[..., :1], y[..., 1:2]], dim=-1),
    "stack": lambda m, t, y: torch.stack(
        [a * b for a, b in zip(y.unbind(-1), y.sin().unbind(-1)[::-1], strict=True)], -1
    ),
    "reshapes": lambda m, t, y: y.view(*y.shape[:-1], 2, 2).transpose(-1, -2).reshape(y.shape) * m.v,
    "chunks": lambda m, t, y: F.pad(torch.mul(*y.chunk(2, -1)), (1, 1), value=0.3).sin(),
    "assignment": assigned,
    "written matrix": matrix_of_parameters,
    "activations": lambda m, t, y: F.elu(y) + F.leaky_relu(y, 0.2) - F.silu(y) + F.relu(y - 0.1) - F.gelu(y),
    "more activations": lambda m, t, y: (
        F.softplus(30 * y) / 30 + F.selu(y) - F.mish(y) + F.gelu(y, approximate="tanh") / 2
    ),
    "in place": lambda m, t, y: F.elu(y * 2, 0.5, inplace=True).clone().mul_(0.5).sub_(m.v).clamp_(min=-1),
    "clamps": lambda m, t, y: y.clamp(-0.3, 0.5) + F.hardtanh(y) * torch.clamp(t, max=0.4) + y.clamp_min(0),
    "roll and diag": lambda m, t, y: y.roll(1, -1) @ torch.diag(m.v) + torch.diag_embed(y).sum(-2).sin(),
    "layer norm": lambda m, t, y: m.norm(y + m.table[1]),
    "indices": lambda m, t, y: y[..., m.order] + y[..., [1, 1, 0, 2]] * m.table[2] / 2,
    "where": lambda m, t, y: (
        torch.where((y > 0) & ~(t > 0.31), y, m.v * y) + (t < 0.6).float() * y.masked_fill(m.mask, 1)
    ),
    "remainders": lambda m, t, y: y * (t % 0.37) + (t // 0.37) + torch.floor(3.1 * t) * y.atan(),
    "look up": look_up,
    "detach": lambda m, t, y: y.detach().sin() * y + y.data.cos() * m.v.detach(),
    "no grad": without_gradient,
    "context": lambda m, t, y: m.context * y.sin() + torch.sin(t) * m.context.flip(-1),
    "time as input": lambda m, t, y: torch.cat([y[..., 1:], torch.ones_like(y[..., :1]) * t], -1) @ m.A,
    "derived weights": lambda m, t, y: y @ torch.linalg.matrix_exp(m.A - m.A.T) * F.softplus(m.k),
    "vectors": lambda m, t, y: (
        F.normalize(y, dim=-1) + F.pad(y.diff().cross(y[..., 1:].sin(), dim=-1), (1, 0))
    ),
    "filled with the time": lambda m, t, y: y * torch.full_like(y, t) + y.new_ones(WIDTH).fill_(t),
    "angles": lambda m, t, y: torch.atan2(y, y.flip(-1).exp() * m.v.sign()) + y.exp().atan2(m.k),
    "group norm": lambda m, t, y: F.group_norm(y.reshape(-1, WIDTH), 2, m.v, m.A[0], 0.1).view_as(y),
    "gated cell": lambda m, t, y: m.cell(y.sin().reshape(-1, WIDTH), y.reshape(-1, WIDTH)).view_as(y) - y,
    "einsum": lambda m, t, y: torch.einsum("...i,ij,...j->...j", y, m.A, y.cos()),
}
INNER_GRADIENTS = {"hamiltonian": hamiltonian, "divergence": divergence}


def results(field, y0, backend, times=(0, 0.3, 0.9), **options):
    y0 = y0.clone().requires_grad_()
    states = solve(field, y0, times, backend=backend, **{"solver": FixedStep("midpoint")} | options)
    return states, *torch.autograd.grad(states.sin().sum(), [y0, *field.parameters()], materialize_grads=True)


def assert_backends_agree(field, y0, tolerance=1e-10, **options):
    found, expected = (results(field, y0, backend, **options) for backend in ("fused", "torch"))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
