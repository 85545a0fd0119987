"""Products with a graph's Jacobians, as more nodes of that graph."""

from typing import NamedTuple

import numpy as np

from relode.compiler.graph.graph import ONE, ZERO, Graph, Node, Value
from relode.compiler.graph.operations import OPERATIONS, Rule


class Contribution(NamedTuple):
    """gradient[targets] += left·right, for arrays of slots."""

    targets: np.ndarray
    left: np.ndarray
    right: np.ndarray


def push_forward(graph: Graph, results: np.ndarray, sources: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The slots of (∂results/∂sources)·changes."""
    tangents = np.full(graph.size, ZERO)
    tangents[sources] = changes
    for node in graph.needed_for([results]):
        own = tangents[node.first : node.first + node.size]
        if node.op == "dot":
            left, right, start = node.operands
            own[:] = tangents[start]
            for moved, fixed in ((tangents[left], right), (tangents[right], left)):
                if moved.any():
                    # A factor without a tangent is left out, since the other one may be infinite.
                    fixed = np.where(moved == ZERO, ZERO, fixed)
                    own[:] = Value(graph, moved).dot(Value(graph, fixed), Value(graph, own.copy())).slots
        elif node.operands:
            for operand, rule in zip(node.operands, OPERATIONS[node.op].rules, strict=True):
                if rule and (moving := tangents[operand] != ZERO).any():
                    term = _product(graph, node, rule, moving, tangents[operand])
                    own[moving] = _sum(graph, own[moving], term)
    return tangents[results]


def pull_back(
    graph: Graph,
    results: np.ndarray,
    seeds: np.ndarray,
    sources: np.ndarray,
    summed: np.ndarray | None = None,
) -> tuple[np.ndarray, list[Contribution]]:
    """The slots of (∂results/∂sources)ᵀ·seeds, and the contributions to the same for the slots `summed`.

    Those are left as products, so that a kernel can add them straight to a gradient that many samples share.
    """
    nodes, cotangents = graph.needed_for([results]), np.full(graph.size, ZERO)
    is_summed, active = np.zeros(graph.size, bool), np.zeros(graph.size, bool)
    if summed is not None:
        is_summed[summed] = active[summed] = True
    active[sources] = True
    for node in nodes:
        for operand, rule in zip(node.operands, _rules(node), strict=True):
            if rule:
                active[node.slots] |= active[operand].reshape(node.size, -1).any(axis=1)
    contributions = []

    def send(targets: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        left, right = np.broadcast_to(left, targets.shape), np.broadcast_to(right, targets.shape)
        reached = active[targets] & (left != ZERO)
        if (part := reached & is_summed[targets]).any():
            contributions.append(Contribution(targets[part], left[part], right[part]))
        if (part := reached & ~is_summed[targets]).any():
            _accumulate(graph, cotangents, Contribution(targets[part], left[part], right[part]))

    send(results, seeds, np.array(ONE))
    for node in reversed(nodes):
        own = cotangents[node.slots]
        if node.op == "dot":
            left, right, start = node.operands
            send(left, own[:, None], right)
            send(right, own[:, None], left)
            send(start, own, np.array(ONE))
        elif node.operands:
            for operand, rule in zip(node.operands, OPERATIONS[node.op].rules, strict=True):
                if rule and (moving := active[operand] & (own != ZERO)).any():
                    send(operand[moving], _product(graph, node, rule, moving, own), np.array(ONE))
    return cotangents[sources], contributions


def _rules(node: Node) -> tuple[object, ...]:
    return OPERATIONS[node.op].rules if node.op in OPERATIONS else (True,) * len(node.operands)


def _product(graph: Graph, node: Node, rule: Rule, moving: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return rule(*(Value(graph, slots[moving]) for slots in (factors, node.slots, *node.operands))).slots


def _sum(graph: Graph, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    total, both = second.copy(), first != ZERO
    total[both] = (Value(graph, first[both]) + Value(graph, second[both])).slots
    return total


def _accumulate(graph: Graph, cotangents: np.ndarray, terms: Contribution) -> None:
    """Targets with equally many terms make one dot product, which for a dense layer is its transpose."""
    order = np.argsort(terms.targets, kind="stable")
    targets, firsts, counts = np.unique(terms.targets[order], return_index=True, return_counts=True)
    for count in np.unique(counts):
        own = targets[counts == count]
        rows = order[firsts[counts == count, None] + np.arange(count)]
        left, right = Value(graph, terms.left[rows]), Value(graph, terms.right[rows])
        if count == 1:
            product = left if (right.slots == ONE).all() else left * right
            cotangents[own] = _sum(graph, cotangents[own], product.slots[:, 0])
        else:
            cotangents[own] = left.dot(right, Value(graph, cotangents[own])).slots
