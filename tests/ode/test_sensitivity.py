import pytest
import torch
from torch import nn

import relode
from relode import FixedStep, Sensitivity
from relode.figures.diagnostics import pattern_figure
from relode.ode.derivatives.propagation import Transition


class Attraction(nn.Module):
    """The rows of the state interact."""

    def __init__(self):
        super().__init__()
        self.strength = nn.Parameter(torch.tensor(0.8))
        self.frozen = nn.Parameter(torch.tensor(0.3), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, t, y):
        return self.strength * (y.mean(0) - y).sin() + self.frozen * t


def by_autograd(module, function, y0):
    y0 = y0.clone().requires_grad_()
    sources = [*(weight for weight in module.parameters() if weight.requires_grad), y0]
    entries = function(y0).flatten()
    rows = [
        torch.autograd.grad(entry, sources, retain_graph=True, materialize_grads=True) for entry in entries
    ]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def assert_is(jacobian, expected):
    v, w = torch.randn_like(expected[0]), torch.randn_like(jacobian.states)
    assert jacobian.shape == expected.shape
    found = jacobian.dense(), jacobian.matvec(v), jacobian.rmatvec(w)
    torch.testing.assert_close(found, (expected, expected @ v, w.flatten() @ expected), rtol=0, atol=1e-12)
    system, rows = jacobian.system(), len(jacobian.system().transitions[-1])
    torch.testing.assert_close(torch.linalg.solve(system.matrix, system.right_side)[-rows:], expected[-rows:])


def partly_frozen():
    field = relode.HamiltonianField(2, 2)
    field.bias.requires_grad_(False)
    return field


@pytest.mark.parametrize(
    "make", [Attraction, partly_frozen, lambda: relode.LayerField(2).requires_grad_(False)]
)
def test_the_operator_stays_the_jacobian_at_the_weights_it_was_made_with(make):
    field, y0, solver = make().double(), torch.randn(3, 2).double(), FixedStep("rk4", 2)
    expected = by_autograd(
        field, lambda y: relode.solve(field, y, [0, 0.4, 1], solver=solver, backend="torch"), y0
    )
    with torch.no_grad():
        jacobian = Sensitivity(field, y0, [0, 0.4, 1], solver=solver)
        for tensor in (y0, *field.parameters()):
            if tensor.requires_grad or tensor is y0:
                tensor.add_(1)
        assert_is(jacobian, expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = relode.LayerField(3, 2)

    def forward(self, y):
        return relode.solve(self.field, y, [0, 1], solver=FixedStep("euler", 2))[-1]


STACKS = {
    "rows": lambda: (
        [Transition(2, 3, "pad"), Block(), Transition(3, 2, "project"), Transition(2, 4, "zero")],
        (2, 2),
    ),
    "pictures": lambda: (
        [Transition(1, 2, "pool", pictures=True), Transition(2, 1, "upsample", pictures=True)],
        (1, 1, 3, 4),
    ),
    "in place": lambda: ([nn.ReLU(inplace=True), nn.Linear(2, 2)], (3, 2)),
}


@pytest.mark.parametrize("case", STACKS)
def test_a_stack_of_layers_has_sensitivities(case):
    layers, shape = STACKS[case]()
    stack, y0 = nn.Sequential(*layers).double(), torch.randn(shape).double()
    assert_is(Sensitivity.of_layers(stack, y0), by_autograd(stack, lambda y: stack(y.clone()), y0))


def test_the_blocks_are_the_kronecker_products_of_the_theory():
    layers = [Transition(2, 3, "pad", 0.5), Transition(3, 3, "identity", 0.5), Transition(3, 2, "zero", 0.5)]
    y, eye = torch.randn(4, 2).double(), lambda *sizes: torch.eye(*sizes, dtype=torch.float64)
    system, column = Sensitivity.of_layers([layer.double() for layer in layers], y).system(), 0
    for layer, transition, source in zip(layers, system.transitions, system.sources, strict=True):
        weight, (after, before) = layer.weight.detach(), layer.weight.shape
        slopes = torch.diag(1 - torch.tanh(y @ weight.T).flatten() ** 2)
        carry = eye(after, before) * (layer.carry != "zero")
        torch.testing.assert_close(
            transition, torch.kron(eye(4), carry) + 0.5 * slopes @ torch.kron(eye(4), weight)
        )
        # The theory counts K's entries by column, and PyTorch by row.
        own = source[:, column : column + weight.numel()].unflatten(1, (after, before)).mT.flatten(1)
        torch.testing.assert_close(own, 0.5 * slopes @ torch.kron(y, eye(after)))
        assert not source[:, :column].any()
        y, column = layer(y).detach(), column + weight.numel() + after
    drawn = pattern_figure(system.matrix, system.right_side).axes[0].images[0].get_array()
    assert ((drawn != 0) == (system.matrix != 0).numpy()).all()


def test_pooling_takes_means_and_upsampling_restores_an_odd_size():
    down, up = Transition(1, 2, "pool", pictures=True), Transition(2, 1, "upsample", pictures=True)
    for layer in (down, up):
        nn.init.zeros_(layer.weight)
    pooled = down(torch.arange(9.0).view(1, 1, 3, 3))
    assert pooled.tolist() == [[[[2, 3.5], [6.5, 8]], [[0, 0], [0, 0]]]]
    assert up(pooled, (3, 3)).tolist() == [[[[2, 2, 3.5], [2, 2, 3.5], [6.5, 6.5, 8]]]]


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return 2 * y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        return torch.from_numpy(2 * cotangent.numpy())


def test_a_product_that_autograd_cannot_give_is_refused():
    jacobian = Sensitivity(lambda t, y: Opaque.apply(y), torch.ones(1), [0, 1], solver=FixedStep("euler"))
    assert jacobian.dense().tolist() == [[1], [3]]
    with pytest.raises(relode.InputError, match="differentiable"):
        jacobian.matvec(torch.ones(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda field: Sensitivity(field, torch.ones(1, 2), [0, 1], solver=relode.Adaptive()), "FixedStep"),
        (lambda field: Sensitivity(field, torch.ones(1, 2), [0, 1]).matvec(torch.ones(6)), r"\(8,\)"),
        (lambda field: Sensitivity(field, torch.ones(9000, 2), [0, 1], backend="torch").dense(), "limit"),
        (lambda field: Sensitivity(field, torch.ones(9000, 2), [0, 1], backend="torch").system(), "limit"),
        (
            lambda field: torch.inference_mode()(lambda: Sensitivity(field, torch.ones(2), [0, 1]))(),
            "inference",
        ),
        (lambda field: Transition(2, 3, "project"), "Use 'pad'"),
        (lambda field: Transition(2, 3, "pool"), "only pictures"),
        (lambda field: Transition(2, 3, "pad")(torch.ones(4, 3)), "shape"),
    ],
)
def test_a_misuse_is_named(call, message):
    with pytest.raises(relode.InputError, match=message):
        call(relode.LayerField(2))
