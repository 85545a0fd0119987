from collections.abc import Sequence, Sized
from itertools import pairwise

from relode import limits
from relode.errors import InputError
from relode.ode.controls import Control
from relode.ode.fields.dense import Chain, DenseField


class MLPField(DenseField):
    """y′ = MLP(yᵖ, u), plus A·(y, u) if `linear`; p is `power`, and u holds `inputs` external inputs.

    Layer i has the parameters `weight{i}` and `bias{i}`, and A is `linear`; each has the nodes first.
    """

    def __init__(
        self,
        state: int,
        hidden: Sequence[int] = (50,),
        activation: str = "tanh",
        *,
        inputs: int = 0,
        linear: bool = False,
        power: int = 1,
        nodes: int = 1,
        horizon: float = 1.0,
        control: str = "piecewise_constant",
    ) -> None:
        if not isinstance(hidden, Sized):
            raise InputError(f"hidden lists the widths of the hidden layers, as in [50], not {hidden!r}.")
        limits.check_count("The number of hidden layers", len(hidden), limits.LAYERS, least=0)
        limits.check_count("inputs", inputs, limits.WIDTH, least=0)
        widths = [limits.check_count("A layer's width", size, limits.WIDTH) for size in (*hidden, state)]
        chain = Chain(
            (state + inputs, *widths), power=limits.check_count("power", power, 9), linear=bool(linear)
        )
        super().__init__(chain, Control(control, nodes, horizon), activation)
        if (count := nodes * chain.weights) > limits.WEIGHTS:
            raise InputError(
                f"The field would have {count:,} weights, past the limit of {limits.WEIGHTS:,}. Use smaller hidden "
                "layers, or fewer nodes."
            )
        for layer, (before, after) in enumerate(pairwise(chain.sizes)):
            self.add_weight(f"weight{layer}", after, before)
            self.add_weight(f"bias{layer}", after, gain=0)
        if linear:
            self.add_weight("linear", state, state + inputs, gain=0)
