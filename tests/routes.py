"""The three ways that a call of `odeint` or `odeint_adjoint` can go, each as `route(function, field, y0, t, …)`."""

from torch import nn

import relode


class OffTheKernels(nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, t, y):
        y.flatten()[0].item()
        return self.field(t, y)


def on_the_kernels(odeint, field, *arguments, **options):
    return odeint(field, *arguments, **options, backend="fused")


def in_pytorch(odeint, field, *arguments, **options):
    stats = relode.Stats()
    states = odeint(OffTheKernels(field), *arguments, **options, stats=stats)
    assert "item" in stats.reason
    return states


def by_torchdiffeq(odeint, field, *arguments, **options):
    return odeint(field, *arguments, **options, backend="torch")


ROUTES = {"kernels": on_the_kernels, "pytorch": in_pytorch, "torchdiffeq": by_torchdiffeq}
