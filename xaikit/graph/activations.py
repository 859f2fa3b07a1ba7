"""Recognising activations that are written out, such as `x * sigmoid(x)` or `x.clamp(min=0)`."""

import torch
from torch import fx

from xaikit.graph.nodes import build, call_instead, prune
from xaikit.graph.operations import kind, operation, role, sources
from xaikit.graph.walk import run

POINTS = (-1e6, -2.0, -0.5, -1e-3, 0.0, 1e-3, 0.5, 2.0, 7.0, 1e6)  # that tell a ReLU from others
JOINS = ("multiply", "divide", "select")  # the roles in which a written-out activation ends


def name_activations(graph: fx.Graph, device: torch.device) -> None:
    """Make each written-out activation one node, and each ReLU a call of `relu`."""
    for node in list(graph.nodes):
        may_end_one = kind(node) == "activation" or role(node) in JOINS
        if may_end_one and operation(node) != "relu" and (source := _sole_source(node)):
            formula = _formula(source, node)
            if _is_relu(formula, device):
                call_instead(node, torch.ops.aten.relu.default, source)
            elif kind(node) not in ("activation", "scale") or _scales_a_formula(node):
                call_instead(node, build(formula), source, name="activation")
    prune(graph)


def _scales_a_formula(node: fx.Node) -> bool:
    return kind(node) == "scale" and operation(sources(node)[0]) == "Formula"


def _sole_source(node: fx.Node) -> fx.Node | None:
    """The nearest tensor that this node is an element-wise function of."""
    frontier = {node}
    if _scales_a_formula(node):  # as in x * relu6(x + 3) / 6
        return sources(sources(node)[0])[0] if _is_elementwise(node) else None
    while node in frontier or len(frontier) > 1:
        latest = max(frontier)
        if not _is_elementwise(latest):
            return None
        frontier = frontier - {latest} | set(sources(latest))
    return frontier.pop()


def _is_elementwise(node: fx.Node) -> bool:
    by_kind = kind(node) in ("activation", "sum", "shift", "product", "scale")
    same_shape = all(source.meta["shape"] == node.meta["shape"] for source in sources(node))
    others = (n for n in node.all_input_nodes if not n.meta["data"])
    plain_constants = all(n.op == "get_attr" or operation(n).endswith("_like") for n in others)
    by_role = role(node) in (*JOINS, "compare", "cast")
    return node.meta["data"] and same_shape and plain_constants and (by_kind or by_role)


def _formula(source: fx.Node, result: fx.Node) -> fx.Graph:
    """The nodes from `source` to `result`, as a graph of their own."""
    formula = fx.Graph()
    copies = {source: formula.placeholder("x")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = formula.node_copy(node, copied)
        return copies[node]

    formula.output(copied(result))
    for node in formula.nodes:
        node.meta["output_of"] = ()
    return formula


def _is_relu(formula: fx.Graph, device: torch.device) -> bool:
    if any(node.meta["layer"].numel() > 1 for node in formula.find_nodes(op="get_attr")):
        return False
    x = torch.tensor(POINTS, device=device)
    try:
        return torch.equal(run(formula, x).float(), x.relu())
    except (RuntimeError, IndexError):  # it needs more dimensions than a ReLU would
        return False
