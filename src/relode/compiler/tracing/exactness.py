"""The graph has one dtype. It holds integers and truth values as floats, and must give what PyTorch gives for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relode.compiler.tracing.flow import Unrecordable, reads_of
from relode.compiler.tracing.operands import Context, Operand
from relode.compiler.tracing.rules import CASTS, FILLS, LOGICAL, MOVING
from relode.compiler.tracing.trace import Call, NumberRef, name_of

WHOLE = (torch.int64, torch.int32, torch.bool)
# Functions that are exact on integers as long as their operands and their result are.
EXACT = frozenset(
    """add radd sub subtract rsub mul multiply rmul neg negative abs absolute sign sgn square pow floordiv floor_divide
    mod remainder fmod div divide maximum minimum max min amax amin clamp clip clamp_min clamp_max relu floor ceil round
    trunc diff sum cumsum searchsorted bucketize where masked_fill""".split()  # noqa: SIM905
)
INDEXING = ("getitem", "setitem", "index_select", "gather")
SUMS = ("sum", "cumsum")
# These put their last argument into a tensor, which PyTorch rounds to that tensor's dtype.
STORING = ("setitem", "fill", "masked_fill", "pad")


def converted(context: Context, call: Call, operands: Sequence[Operand], real: Tensor, ids: Tensor) -> Tensor:
    """The `ids` of the call's result `real`, brought to its dtype. `operands` are all of the trace's.

    What cannot be exact is refused, and what may turn out not to be is guarded.
    """
    dtype, given = operands[1].real.dtype, [operands[index] for index in reads_of(call)]
    source, is_cast = given[0].real.dtype if given else real.dtype, call.function in CASTS
    if real.dtype not in WHOLE:
        if real.dtype != dtype and not (is_cast and source == torch.bool):
            raise Unrecordable(f"computes in {real.dtype}, and the state is {dtype}")
        return ids
    if call.function in FILLS or call.function in MOVING:
        return ids
    if real.dtype == torch.bool and call.function not in LOGICAL:
        raise Unrecordable(f"calls {name_of(call.function)} on truth values")
    for operand in given:
        if operand.real.is_floating_point() and operand.real.dtype != dtype:
            raise Unrecordable(f"computes in {operand.real.dtype}, and the state is {dtype}")
    if not is_cast:
        _check_computation(context, call, given, real, dtype)
    elif source not in (real.dtype, torch.bool):
        convert = (lambda x: x.where(1, 0)) if real.dtype == torch.bool else (lambda x: x.apply("trunc"))
        ids = torch.from_numpy(context.each(convert, ids.numpy()))
    if real.dtype != torch.bool and _plain_name(call) not in INDEXING:
        _guard(context, ids.numpy(), min(_exact_below(dtype), torch.iinfo(real.dtype).max))
    return ids


def _check_computation(
    context: Context, call: Call, given: Sequence[Operand], real: Tensor, dtype: torch.dtype
) -> None:
    name, limit = _plain_name(call), _exact_below(dtype)
    values = [*call.arguments, *(value for _, value in call.keywords)]
    numbers = [value for value in values if isinstance(value, NumberRef) and value.kind is not np.ndarray]
    if name in STORING:
        is_exact = _is_held(context, values[-1], given[-1].real.dtype, real.dtype)
    elif real.dtype == torch.bool:
        is_exact = True
    else:
        is_exact = (name in EXACT or call.function in LOGICAL) and "alpha" not in dict(call.keywords)
        is_exact &= name != "pow" or (len(numbers) == 1 and context.ask(numbers[0], lambda x: x >= 0))
    if not is_exact:
        raise Unrecordable(f"calls {name_of(call.function)} on integers or truth values")
    integers = [each for each in given if not each.real.is_floating_point() and each.real.dtype != torch.bool]
    if not integers or name in INDEXING:
        return
    if any(number.kind is float for number in numbers):  # PyTorch then compares in its default dtype.
        limit = min(limit, _exact_below(torch.float32))
    if any(context.ask(number, lambda x: limit <= abs(x) < np.inf) for number in numbers):
        raise Unrecordable(f"computes with an integer that {dtype} cannot hold")
    for operand in integers:
        terms = (
            max(operand.real.numel() // max(real.numel(), 1), *operand.real.shape, 1) if name in SUMS else 1
        )
        _guard(context, context.array(operand), limit / terms)


def _is_held(context: Context, value: Any, tensors_dtype: torch.dtype, target: torch.dtype) -> bool:
    """Whether a tensor of the dtype `target` takes `value` as it is."""
    if isinstance(value, NumberRef):
        return context.ask(value, lambda x: x in (0, 1) if target == torch.bool else float(x).is_integer())
    return tensors_dtype in (target, torch.bool)


def _exact_below(dtype: torch.dtype) -> float:
    """Half of the range in which it holds every integer, which leaves room for the sum within a division."""
    return 1 / torch.finfo(dtype).eps


def _guard(context: Context, ids: np.ndarray, limit: float) -> None:
    context.require(lambda x: x.apply("abs") < limit, ids)


def _plain_name(call: Call) -> str:
    """Alike for a function, its operator and their forms that work in place."""
    name = name_of(call.function)
    is_in_place = name.startswith("__i") and name not in ("__invert__", "__int__")
    return name.strip("_")[is_in_place:]
