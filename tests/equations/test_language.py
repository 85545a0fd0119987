import copy
import math
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relode
from relode.equations.parsing import parse


def slope(text, *state, t=0.0):
    return relode.Equations(text)(t, torch.tensor(state, dtype=torch.float64)).tolist()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("-x^2", -4),
        ("2 * x^3 + 1", 17),
        ("x^3^2", 512),
        ("x**-1 / 4", 0.125),
        ("x^0.5 + sqrt(x) + x^x", 2 * 2**0.5 + 4),
        ("exp(x) + log(x) + log10(x)", math.exp(2) + math.log(2) + math.log10(2)),
        ("sin(x) + cos(t) * tan(x) - tanh(x)", math.sin(2) + math.cos(3) * math.tan(2) - math.tanh(2)),
        ("abs(-x) * sign(-x) + min(x, 1, 5) + max(x, t)", 2),
        ("10 if 1 < x <= 2 else 20", 10),
        ("(x > 3 or t == 3) + (x != 2 and t > 0) + (not x >= 3)", 2),
        ("2·π − x² × 007", 2 * math.pi - 28),
        ("1e-1 + .5 + 2.", 2.6),
    ],
)
def test_expressions_have_their_usual_values(code, expected):
    assert slope(f"x' = {code}", 2, t=3.0) == pytest.approx([expected])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffx′ = −λ · x  # decay\r\nλ = 3\r\n",
        "lambda = 3; dx/dt = -lambda * x;",
        "x’ = -`rate (1/s) #1` * x\n\n`rate (1/s) #1` = 3",
        "x' = -(a +\n  b) * x\n   + 0\na = in\nb = 2\nin = 1",
        "x'\u00a0=\t-k₁*x\nk₁∼6/2∈[0,∞] per record",
    ],
)
def test_text_is_taken_as_people_type_it(text):
    assert slope(text, 2) == [-6]


def test_a_second_derivative_adds_a_state():
    field = relode.Equations("y' = x'\nx'' = -x - c * x' + u\nc ~ 0.5")
    assert (field.states, field.inputs) == (["y", "x", "x'"], ["u"])
    assert field(0, torch.tensor([0.0, 1, 2]), torch.tensor([10.0])).tolist() == [2, 2, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x' = a\na = b\nb = a + 1", "circular: "),
        ("x' = -x\ny' = x\nx(0) = y(0)\ny(0) = x(0)", "circular"),
        ("x' = -k * x\n\nk ~ 5 in [0, 1]", "Line 3 .* outside its bounds"),
        ("x' = -k * x\nk ~ 1 in [1, 1]", "write = instead"),
        ("x' = -k1 * x\nkl ~ 1", "Line 2 .* nothing uses 'kl'.*k1"),
        ("x' = -k * x\nk ~ 1 in (0, 2)", "write an unknown as"),
        ("x' = -k * x\nk ~ x", "must be a number"),
        ("x' = -k * x\nk ~ nan", "finite"),
        ("x' = 2x", "Multiply with"),
        ("x' = k(1 - x)", r"write k \* "),
        ("x' = ln(x)", "Write log"),
        ("x' = 0,5 * x", "decimals with a point"),
        ("x' = min(x)", "two or more"),
        ("x' = (x", "brackets"),
        ("x' = 1 if x", "a if condition else b"),
        ("x' = 1\nx = 2", r"line 1 already.*x\(0\)"),
        ("x' = 1\ny' = 1\nx(0) = 0\ny(1) = 0", "another time"),
        ("x' = 1\nxx(0) = 0", "Did you mean 'x'"),
        ("x' = 1\nx += a * b", "one column"),
        ("x' = y'", "y' is not defined"),
        ("t' = 1", "the time"),
        ("a = 1", "no state"),
        ("x' = __import__('os').getcwd()", "no meaning"),
        ("x' = x.real", "no meaning"),
        ("x' = " + "(" * 60 + "x" + ")" * 60, "nested more than 50"),
        ("x' = " + "-" * 3000 + "x", "nested more than 200"),
        ("x' = " + "x + " * 2000 + "x", "longer than 4,000"),
        ("x' = 1\n" * 10_000, "the limit is 50,000"),
        ("".join(f"x{i}' = 1\n" for i in range(101)), "101 states"),
    ],
    ids=lambda text: re.sub(r"\W+", "_", text[:25]),
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(relode.InputError, match=message):
        relode.Equations(text)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(relode.InputError, match=r"Line 1 .*'rat' is not defined.*Did you mean 'rate'"):
        relode.solve(relode.Equations("x' = -rat * x\nrate = 2"), torch.ones(1), [0, 1])


PIECES = [
    *"xykt'()[]=~+-*/^,<>;#`\n 12.",
    "+=",
    " in ",
    " if ",
    " else ",
    "per record",
    "net(",
    "exp(",
    "(0)",
    "**",
]


@settings(max_examples=600)
@given(
    st.sampled_from(["", "x' = ", "x' = k\nk ~ ", "x' = 1\n"]),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=1), max_size=12),
)
def test_any_text_is_parsed_or_refused(head, pieces):
    try:
        field = relode.Equations(head + "".join(pieces))
    except relode.InputError:
        return
    state = torch.ones(len(field.states))
    assert field(0.0, state, torch.ones(len(field.inputs))).shape == state.shape


EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "t", "2", "0.5"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("{}({})".format, st.sampled_from(["", "-", "sin", "tanh"]), inner)
        | st.builds("({})^2".format, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(EXPRESSIONS)
def test_precedence_is_pythons(code):
    expected = eval(code.replace("^", "**"), vars(math) | {"x": 0.7, "t": 1.3})
    assert slope(f"x' = {code}", 0.7, t=1.3) == pytest.approx([expected])


def test_a_long_chain_of_definitions_needs_no_recursion():
    text = "x' = a0\n" + "".join(f"a{i} = a{i + 1} + 1\n" for i in range(1500)) + "a1500 = x"
    assert len(parse(text).order) == 1502
    assert slope(text, 1) == [1501]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_module_runs_on_the_kernels_with_the_known_gradient(dtype):
    field, stats = relode.Equations("x' = -type * t * x\ntype ~ 0.5"), relode.Stats()
    end = relode.solve(
        field, torch.ones(3, 1, dtype=dtype), [0, 2], solver=relode.Adaptive(rtol=1e-6), stats=stats
    )[-1]
    end.sum().backward()
    assert stats.backend == "fused"
    assert field.type_.grad.item() == pytest.approx(-6 / math.e, rel=1e-4)


def test_the_module_is_copied_with_its_values():
    field, state = relode.Equations("x' = k * net(x) + k\nk ~ 1"), torch.ones(1)
    torch.nn.init.normal_(field.net1)
    for other in (copy.deepcopy(field), pickle.loads(pickle.dumps(field))):
        assert other(0, state) == field(0, state) != 1
