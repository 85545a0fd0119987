"""Counting what one evaluation of a field is for PyTorch."""

from typing import NamedTuple

import torch

from relode.compiler.graph.module import evaluate_graph
from relode.compiler.tracing.flow import Flow
from relode.compiler.tracing.trace import name_of

# The matrix products, each with the argument whose last axis is summed over.
PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1}


class Work(NamedTuple):
    """For the whole batch: the `calls`, the `entries` that they write, and the `products` of their matrices, which
    have so many `weights`."""

    calls: int
    entries: int
    products: int
    weights: int


def work_of(flow: Flow) -> Work:
    """A gradient within the field counts as all that came before it."""
    tensors, weights = flow.trace.tensors, dict[int, int]()
    forward, gradients = list[tuple[int, int]](), list[tuple[int, int]]()  # each call's entries and products
    for place in flow.lowered:
        call, reads = flow.trace.calls[place], flow.reads[place]
        if call.function is torch.autograd.grad:
            gradients += forward
            continue
        if call.function is evaluate_graph:
            samples = len(tensors[call.results[0]])
            forward += [(samples * node.size, 0) for node, _ in call.arguments[0].steps]
            continue
        held = {flow.storages[index] for index in reads}
        entries = sum(tensors[index].numel() for index in call.results if flow.storages[index] not in held)
        summed, terms = PRODUCTS.get(name_of(call.function)), 0
        if summed is not None and len(reads) > summed + 1 and tensors[reads[summed]].ndim:
            terms = tensors[reads[summed]].shape[-1]
            weights |= {index: tensors[index].numel() for index in reads if index not in flow.live}
        forward.append((entries, entries * terms))
    calls = forward + gradients
    return Work(
        calls=len(calls),
        entries=sum(entries for entries, _ in calls),
        products=sum(products for _, products in calls),
        weights=sum(weights.values()),
    )
