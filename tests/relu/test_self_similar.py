import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relode.errors import InputError
from relode.relu.self_similar import SelfSimilar

X = np.append(np.random.default_rng(0).random(500), [0, 1])
TENT = [(0, 0), (0.5, 1), (1, 0)]
HALVES = [[(0, 0), (1, 0.5)], [(0, 0.5), (1, 1)]]
PARABOLA = SelfSimilar([(0, 0), (0.5, 0.25), (1, 0)], [0.25], [TENT])


def run(net):
    return net.sequential()(torch.tensor(X)[:, None]).detach().numpy()[:, 0]


@st.composite
def polylines(draw, lowest):
    knots = [0, *sorted(draw(st.sets(st.integers(1, 9), max_size=2))), 10]
    return [(knot / 10, draw(st.integers(7 * lowest, 7)) / 7) for knot in knots]


@given(
    polylines(-1),
    st.lists(st.tuples(st.floats(-0.3, 0.3), polylines(0)), min_size=1, max_size=3),
    st.integers(1, 4),
)
def test_both_realisations_equal_the_recursion(source, terms, level):
    def recursion(x, n):
        if n == 0:
            return 0
        copies = (weight * recursion(np.interp(x, *np.transpose(knots)), n - 1) for weight, knots in terms)
        return np.interp(x, *np.transpose(source)) + sum(copies)

    function = SelfSimilar(source, *zip(*terms, strict=True))
    deep, wide = function.deep(level), function.wide(level)
    assert (deep.width, wide.depth) == (3, level)
    for values in (function(X, level), run(deep), run(wide)):
        np.testing.assert_allclose(values, recursion(X, level), rtol=0, atol=1e-9)


@pytest.mark.parametrize("realise", [PARABOLA.deep, PARABOLA.wide])
def test_the_tent_case_tends_to_the_parabola_within_the_tracked_error(realise):
    net = realise(6)
    assert 0.7 * net.error[0] < np.abs(run(net) - X * (1 - X)).max() <= net.error[0]


def test_depth_or_width_doubles_with_each_level():
    assert [PARABOLA.deep(level).depth for level in (1, 2, 3, 4)] == [1, 3, 7, 15]
    assert [SelfSimilar(TENT, [0.3, 0.3], HALVES).wide(level).width for level in (1, 2, 3, 4)] == [
        3,
        5,
        9,
        17,
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SelfSimilar(TENT, [0.5, -0.5], HALVES), "below 1"),
        (lambda: SelfSimilar(TENT, [0.5], HALVES), "one weight for each"),
        (lambda: SelfSimilar(TENT, 0.5, HALVES), "must be lists"),
        (lambda: SelfSimilar(TENT, [0.5], [[(0, 0), (1, 2)]]), "leaves"),
        (lambda: SelfSimilar([(0, 0), (0.5, 1)], [0.5], [TENT]), "from 0 to 1"),
        (lambda: SelfSimilar([0, 1, 2], [0.5], [TENT]), "pairs"),
        (lambda: SelfSimilar(TENT, [0.5], TENT[:1]), "pairs"),
        (lambda: PARABOLA.deep(30), "4096 layers"),
        (lambda: PARABOLA.wide(0), "level"),
        (lambda: SelfSimilar(TENT, [0.3, 0.3], HALVES).wide(12), "2048 units"),
        (lambda: SelfSimilar(TENT, [0.3, 0.3], HALVES)(X, 40), "terms"),
    ],
)
def test_unusable_recursions_are_refused_with_the_reason(build, message):
    with pytest.raises(InputError, match=message):
        build()
