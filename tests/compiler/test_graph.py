"""Each operation's machine code and derivative rules against PyTorch, and a graph that is built by hand."""

import math

import numpy as np
import pytest
import torch

import relode
from relode.compiler.graph.field import GraphField
from relode.compiler.graph.graph import Graph, concatenate
from relode.compiler.graph.operations import OPERATIONS
from relode.compiler.llvm.elementary import CODE
from relode.ode.arguments import read_inputs
from relode.ode.cpu.engine import FusedEngine
from relode.ode.cpu.launch import Launch
from relode.ode.methods.engine import Procedure
from relode.ode.methods.grid import make_grid
from relode.ode.methods.tableaus import TABLEAUS
from relode.ode.problem import Problem
from relode.ode.tolerances import StateShape

ONE_STEP = make_grid(np.array([[0.0], [1.0]]))


def on_kernels(op, operands):
    """The value, and the derivatives by each operand in reverse mode and in forward mode."""
    graph, count = Graph(), operands.shape[1]
    y = graph.state(count + 1)
    graph.finish(concatenate([graph.constant([0] * count), graph.apply(op, *(y[i] for i in range(count)))]))
    y0 = torch.nn.functional.pad(operands, (0, 1))
    launch = Launch(GraphField(graph, [], len(y0)), y0, None)
    plain, backward, forward = (
        launch.bind(ONE_STEP, TABLEAUS["euler"], name) for name in (None, "pull", "push")
    )
    rows = launch.rows(y0)
    states, tape = launch.forward(plain, rows, "records")
    cotangents, units = np.zeros_like(states), np.eye(count + 1, dtype=rows.dtype)
    cotangents[1, :, -1] = 1
    pulled = launch.backward(backward, rows, tape, cotangents)[0][:, :count]
    pushed = [
        launch.tangent(forward, tape, np.tile(unit, (len(rows), 1)), launch.weights)[1, :, -1]
        for unit in units[:count]
    ]
    return map(torch.from_numpy, (states[1, :, -1], pulled, np.stack(pushed, 1)))


def test_every_operation_has_machine_code():
    assert CODE.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_an_operation_gives_pytorchs_values_and_derivatives(op, dtype):
    count, eps = len(OPERATIONS[op].rules), torch.finfo(dtype).eps
    special = torch.tensor(
        [0, 1, 2, 3, 0.5, math.inf, math.nan, 1e-320, 88.5, 100, 709.5, 744, 1e4], dtype=torch.float64
    )
    sizes = torch.cat([torch.logspace(-30, 30, 181), torch.linspace(0.01, 8, 200), special])
    numbers = (
        torch.cat([sizes, -sizes])
        if count == 1
        else torch.tensor([-3, -2, -0.7, 0, 0.375, 1, 2, 2.5, math.nan])
    )
    operands = torch.cartesian_prod(*[numbers] * count).reshape(-1, count).to(dtype)
    value, pulled, pushed = on_kernels(op, operands)

    exact_operands = operands.double().requires_grad_()
    exact = expected = OPERATIONS[op].eager(*exact_operands.unbind(1))
    if op == "elu":  # PyTorch 2.6 takes exp(x) − 1, which loses the digits of a small x.
        expected = exact.where(exact > 0, exact_operands[:, 0].expm1())
    floor = 2 * eps if op in ("sin", "cos") else 4 * torch.finfo(dtype).tiny
    torch.testing.assert_close(value, expected.to(dtype), rtol=8 * eps, atol=floor, equal_nan=True)
    (slopes,) = torch.autograd.grad(exact.sum() + 0 * exact_operands.sum(), exact_operands)
    usual = exact.isfinite() & (slopes.abs() < 1e30).all(1) & (operands.abs() < 1e15).all(1)
    for found in (pulled, pushed):
        torch.testing.assert_close(found[usual], slopes[usual].to(dtype), rtol=16 * eps, atol=8 * eps)


def test_a_graph_built_by_hand_has_the_time_inputs_and_values_for_each_sample():
    graph = Graph()
    y, gain, u, rate = graph.state(1), graph.state(1), graph.input(1), graph.parameter(1)
    graph.finish(concatenate([gain * u * graph.time.apply("cos") - rate * y, graph.constant(0)]))
    y0, own, weight = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 1), (5, 1), 1)
    )
    times, inputs, solver = np.array([[0], [0.4], [1.0]]), torch.randn(3, 5, 1).double(), relode.Adaptive()

    problem = Problem(None, y0, read_inputs(inputs, "linear", times, y0))
    engine = FusedEngine.of(
        GraphField(graph, [weight], 5, own=own), problem, relode.Stats(), reads_time=True, is_implicit=False
    )
    found = engine.solve(
        Procedure(solver.stepper(times, lambda: np.empty(0), has_inputs=True, state=StateShape(y0.shape)))
    )
    expected = relode.solve(
        lambda t, y, u: own * u * t.cos() - weight * y,
        y0,
        times[:, 0],
        inputs=inputs,
        hold="linear",
        backend="torch",
    )
    results = [
        (each, *torch.autograd.grad(each.square().sum(), [y0, own, weight])) for each in (found, expected)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)
