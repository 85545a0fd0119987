"""Whether the kernels or PyTorch are the faster, by counted work.

Times are those of one evaluation of the whole batch, in multiplications of float32 in a large matrix product on the
kernels. The figures are from `scripts/benchmark_research.py choice`.
"""

import torch
from torch import Tensor

from relode.compiler import processor
from relode.compiler.graph.graph import Graph
from relode.compiler.graph.operations import OPERATIONS, cost_of
from relode.compiler.tracing.work import Work
from relode.ode.fields.dense import Chain

# A solve of up to this many evaluations is over in PyTorch before the kernels have been handed its recording.
MOST_UNRECORDED = 4
# A graph with more multiplications takes over a second to compile.
MOST_PRODUCTS = 800_000
# Up to LONE samples go one by one. From MANY on, a block of WIDE makes the most of each weight that is loaded.
LONE, MANY, FEW, WIDE = 2, 25, 8, 32
# What a multiplication takes on the kernels, by the samples in a block.
MULTIPLICATION = {1: 4.0, FEW: 1.7, WIDE: 1.0}
# In PyTorch: a call, for each byte of a vector register; the solver's own calls; an entry that a call writes; and a
# weight, which is read again and has its gradient added up at every evaluation.
CALL, SOLVER_CALLS, ENTRY, WEIGHT = 5000, 3, 25, 8
# A multiplication there, at full speed and otherwise.
FULL_SPEED, REDUCED_SPEED = 0.9, 1.4


def lanes_for(samples: int) -> int:
    """The samples in one of the kernels' blocks."""
    return 1 if samples <= LONE else FEW if samples < MANY else WIDE


def suits_chain(chain: Chain, y0: Tensor) -> bool:
    samples, units = y0.numel() // y0.shape[-1], sum(chain.sizes[1:])
    work = Work(
        calls=2 * len(chain.sizes),
        entries=2 * samples * units,
        products=samples * chain.weights,
        weights=chain.weights,
    )
    cost = chain.weights + OPERATIONS["tanh"].cost * units
    return chain.weights <= MOST_PRODUCTS and _are_faster(cost, samples, work, y0.dtype)


def suits_graph(graph: Graph, samples: int, work: Work, dtype: torch.dtype) -> bool:
    products, cost = cost_of(graph)
    return products <= MOST_PRODUCTS and _are_faster(cost, samples, work, dtype)


def _are_faster(cost: int, samples: int, work: Work, dtype: torch.dtype) -> bool:
    """Whether kernels that take `cost` for each sample beat PyTorch's `work`."""
    lanes, threads, size = lanes_for(samples), torch.get_num_threads(), dtype.itemsize / 4
    rounds = -(-samples // (lanes * threads))
    on_kernels = rounds * lanes * cost * MULTIPLICATION[lanes] * size
    in_calls = (work.calls + SOLVER_CALLS) * CALL * processor.REGISTER_BYTES
    in_memory = work.entries * ENTRY + work.weights * WEIGHT
    if on_kernels <= in_calls:
        return True
    speed = FULL_SPEED if processor.pytorch_multiplies_at_full_speed() else REDUCED_SPEED
    return on_kernels <= in_calls + (in_memory + work.products * speed) * size / threads
