"""Holding constant whatever only routes or rescales the signal: gates, attention and divisors.

The network is then linear around its input, and LRP's usual rules apply. Ali et al. 2022,
arXiv:2202.07304.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, fx

from xaikit.graph.nodes import clone, insert, once_per_graph
from xaikit.graph.operations import has_weights, is_gate, kind, operation, role, sources


class Part(IntEnum):
    """The part that a tensor plays in a product. Of two factors, the higher is held constant."""

    SIGNAL = 0
    MIXED_WEIGHTS = 1  # weights that went through a layer, as in talking-heads attention
    WEIGHTS = 2


@once_per_graph
def linearized(graph: fx.Graph) -> fx.Graph:
    """The same outputs, from a graph in which the held tensors count as constants."""
    graph = clone(graph)
    for node in [node for node in graph.nodes if kind(node) == "attention"]:
        values: Any = node.args[2]  # a node of their own, since they may be the queries too
        node.update_arg(2, alias := insert(node, torch.ops.aten.alias.default, values))
        alias.meta |= {"shape": values.meta["shape"], "data": values.meta["data"]}
    parts: dict[fx.Node, Part] = {}
    for node in [node for node in graph.nodes if node.meta["data"]]:
        for source in _held_inputs(node, parts):
            _hold(source, node)
        parts[node] = _part(node, parts)

    carrying = {graph.output_node()}  # the nodes that relevance reaches
    for node in reversed(graph.nodes):
        if node in carrying:
            carrying.update(sources(node))
    idle = [node for node in parts if node not in carrying]
    for node in idle:  # autograd need not record them
        for source in carrying.intersection(sources(node)):
            _hold(source, node)
        node.meta["data"] = False
    return graph


def is_classic(graph: fx.Graph) -> bool:
    """Whether a linearized graph is a classic CNN's, whose body has no attention, no divisor and
    no product of signals. Gates are classic, and so is any head."""
    for node in graph.nodes:
        held: list[Any] = [n.args[0] for n in node.all_input_nodes if n.target is detached]
        is_gated = role(node) == "multiply" and not any(map(_is_inverse, held))
        is_new = kind(node) == "product" or held and node.meta["data"] and not is_gated
        if is_new and node.meta["shape"][:-1].numel() > 2:
            return False
    return True


def _held_inputs(node: fx.Node, parts: dict[fx.Node, Part]) -> list[fx.Node]:
    inputs = sources(node)
    if kind(node) == "attention":
        return [source for source in inputs if source is not node.args[2]]  # all but the values
    if kind(node) == "quotient":
        return [source for source in inputs if source is not node.args[0]]
    if role(node) == "select":
        return [source for source in inputs if role(source) == "compare"]  # the condition
    if kind(node) == "product":
        lowest = min(parts[source] for source in inputs)
        return [source for source in inputs if parts[source] > lowest]
    return []


def _part(node: fx.Node, parts: dict[fx.Node, Part]) -> Part:
    tests = is_gate, _is_positive_weight, _is_inverse, _is_normalised
    if role(node) in ("softmax", "compare") or any(test(node) for test in tests):
        return Part.WEIGHTS
    lowest = min((parts[source] for source in sources(node)), default=Part.SIGNAL)
    return min(lowest, Part.MIXED_WEIGHTS) if has_weights(node) else lowest


def _is_positive_weight(node: fx.Node) -> bool:
    """Whether the node is elu(x) + 1 or 1 + tanh(x): a weight, as in linear attention or a gate."""
    is_plus_one = kind(node) == "shift" and role(node) == "add" and node.args[1] == 1
    return bool(is_plus_one) and operation(sources(node)[0]) in ("elu", "tanh")


def _is_inverse(node: fx.Node) -> bool:
    """Whether the node is a divisor that is multiplied by, such as rsqrt(variance)."""
    if role(node) == "divide":
        return not getattr(node.args[0], "meta", {}).get("data")
    exponent: Any = node.args[1] if operation(node) == "pow" else None
    return role(node) == "inverse" or isinstance(exponent, int | float) and exponent < 0


def _is_normalised(node: fx.Node) -> bool:
    """Whether the node is a / sum(a) or a / mean(a), as in a softmax that is written out."""
    if role(node) != "divide" or getattr(node.args[1], "target", None) is not detached:
        return False
    total: Any = node.args[1].args[0]  # type: ignore[union-attr]
    while (kind(total) in ("shift", "move") or "clamp" in operation(total)) and sources(total):
        total = sources(total)[0]
    return role(total) in ("total", "reduce") and sources(total) == [node.args[0]]


def _hold(source: fx.Node, user: fx.Node) -> None:
    constant = insert(user, detached, source)
    constant.meta |= {"shape": source.meta["shape"], "data": False}
    user.replace_input_with(source, constant)


def detached(value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda x: x.detach() if isinstance(x, Tensor) else x)
