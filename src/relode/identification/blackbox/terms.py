"""A field that is a sum of a few terms from a library: monomials, and the two laws of friction."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relode import limits
from relode.compiler.graph.graph import Graph, concatenate
from relode.compiler.graph.module import GraphModule

FIRST_SHARPNESS = 10.0  # dry friction turns within a tenth of the usual speed, until the fit finds it sharper


def monomials(variables: int, degree: int) -> list[tuple[int, ...]]:
    return [own for n in range(degree + 1) for own in combinations_with_replacement(range(variables), n)]


def term_count(state: int, inputs: int, degree: int) -> int:
    return math.comb(state + inputs + degree, degree) + 2 * state


@lru_cache(maxsize=64)
def _graph(state: int, inputs: int, degree: int) -> Graph:
    graph, count = Graph(), term_count(state, inputs, degree)
    variables = concatenate([graph.state(state), graph.input(inputs)])
    coefficients, sharpness = graph.parameter(state * count), graph.parameter(state)
    chosen, fixed, origins, gains = (graph.data(size) for size in [state * count] * 2 + [state + inputs] * 2)
    z = (variables - origins) * gains
    terms, every = concatenate([graph.constant(1.0), z]), monomials(state + inputs, degree)
    for power in range(2, degree + 1):
        own = [factors for factors in every if len(factors) == power]
        terms = concatenate([terms, terms[[every.index(x[:-1]) for x in own]] * z[[x[-1] for x in own]]])
    x = z[:state]
    terms = concatenate([terms, x * x.apply("abs"), (x * sharpness.apply("exp")).apply("tanh")])
    return graph.finish((coefficients * chosen + fixed).reshape(state, count).dot(terms))


class TermField(GraphModule):
    """x′ = (chosen·coefficients + fixed)·terms(z), where z = ((x, u) − origins)·gains.

    The terms are the monomials of z up to `degree`, then for each state z·|z|, and then tanh(z·exp(sharpness)).
    """

    def __init__(self, state: int, inputs: int, degree: int) -> None:
        self.sizes = state, inputs, limits.check_count("degree", degree, 3)
        count = limits.check_count("The number of terms", state * term_count(*self.sizes), limits.WIDTH)
        super().__init__(_graph(*self.sizes), torch.zeros(2 * (count + state + inputs)))
        self.coefficients = nn.Parameter(torch.zeros(state, count // state))
        self.sharpness = nn.Parameter(torch.full([state], math.log(FIRST_SHARPNESS)))

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of `chosen`, `fixed`, `origins` and `gains`."""
        shape, count = self.coefficients.shape, self.coefficients.numel()
        chosen, fixed = self._data[: 2 * count].view(2, *shape)
        origins, gains = self._data[2 * count :].view(2, -1)
        return chosen, fixed, origins, gains

    def matrix(self) -> np.ndarray:
        chosen, fixed, *_ = self.parts()
        return (chosen * self.coefficients + fixed).numpy(force=True)

    def degrees(self) -> np.ndarray:
        """Of each term. Friction counts as quadratic."""
        state, inputs, degree = self.sizes
        return np.array([*map(len, monomials(state + inputs, degree)), *[2] * 2 * state])

    @property
    def is_linear(self) -> bool:
        return not self.matrix()[:, self.degrees() > 1].any()

    def text(self, names: Sequence[str], centres: np.ndarray, scales: np.ndarray, time: float) -> str:
        """The equations for the variables `names`, which are centres + scales·(x, u), in a time of that unit."""
        state, (*_, origins, gains) = self.sizes[0], (part.numpy(force=True) for part in self.parts())
        shifts, factors = centres + scales * origins, gains / scales
        shown = [
            f"({name} {'-' if shift > 0 else '+'} {abs(shift):.6g})"
            if abs(shift) > 1e-6 * abs(scale)
            else name
            for name, shift, scale in zip(names, shifts, scales, strict=True)
        ]
        terms = [
            (
                [shown[i] + f"^{own.count(i)}" * (own.count(i) > 1) for i in sorted(set(own))],
                factors[[*own]].prod(),
            )
            for own in monomials(len(names), self.sizes[2])
        ]
        terms += [([shown[i], f"abs({shown[i]})"], factors[i] * abs(factors[i])) for i in range(state)]
        terms += [
            ([f"tanh({k * factors[i]:.4g} * {shown[i]})"], 1)
            for i, k in enumerate(self.sharpness.exp().tolist())
        ]
        lines = []
        for name, scale, row in zip(names, scales, self.matrix(), strict=False):
            sums = [
                " * ".join([f"{weight * size * scale / time:.5g}", *parts]).removeprefix("1 * ")
                for weight, (parts, size) in zip(row, terms, strict=True)
                if weight
            ]
            lines.append(f"{name}' = {' + '.join(sums).replace('+ -', '- ') or 0}")
        return "; ".join(lines)

    def _weights(self) -> list[Tensor]:
        return [self.coefficients, self.sharpness]

    def _check(self, y: Tensor, u: Tensor | None) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies share the graph."""
        return type(self), self.sizes, {key: x for key, x in vars(self).items() if key != "_interpreter"}
