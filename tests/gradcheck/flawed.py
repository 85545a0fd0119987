"""A user's field whose backward pass can be made wrong in several ways."""

import os

import torch
from torch import nn
from torch.nn.functional import dropout, linear

EVERY_TENSOR = {"zero": 0.0, "doubled": 2.0, "negated": -1.0}


class Scaled(torch.autograd.Function):
    """The identity, with a gradient that is too large by a factor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values, factor):
        return values.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.factor, None


class Field(nn.Module):
    """The environment's FLAW is read at each call, so that a run trained without one can be tested with one."""

    def __init__(self, width=2):
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 12), nn.Linear(12, width)
        self.gain = nn.Parameter(torch.full([width], 0.5))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, t, y):
        flaw = os.environ.get("FLAW")
        weights = [self.inner.weight, self.inner.bias, self.outer.weight, self.outer.bias, self.gain]
        if flaw in EVERY_TENSOR:
            weights = [Scaled.apply(weight, EVERY_TENSOR[flaw]) for weight in weights]
        gain = {
            "small tensor": lambda: Scaled.apply(weights[4], 1.01),
            "missing": weights[4].detach,
            "nan": lambda: weights[4] + (0 * weights[4]).sqrt(),
        }.get(flaw, lambda: weights[4])()
        hidden = linear(y.detach() if flaw == "detached" else y, *weights[:2]).tanh()
        hidden = dropout(hidden, 0.2) if flaw == "dropout" else hidden
        hidden = hidden.float().to(y.dtype) if flaw == "rounded" else hidden
        value = linear(hidden, *weights[2:4]) + 1e-3 * gain * y
        return value.detach() if flaw == "cut" else value
