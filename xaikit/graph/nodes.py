"""Editing a graph, and making a module of it.

A graph is a torch.fx graph of ATen operators and plain layers. No node works in place, and no two
nodes share a layer. Each node's `meta` holds:

    layer      the module that it calls, or the constant that it stands for
    shape      the shape of its result for a batch of two, if that is a tensor
    data       whether its result depends on the input's values (sizes and constants do not)
    output_of  the names of the original modules whose output it is, innermost first
    scope      the name of the innermost original module that made the call, if any
"""

import copy
from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx, nn

from xaikit.graph.layers import Marker


def input_node(graph: fx.Graph) -> fx.Node:
    return next(iter(graph.nodes))


def output_of(graph: fx.Graph, module: str) -> fx.Node | None:
    """The node that gives the module's output, in its last call."""
    return next((n for n in reversed(graph.nodes) if module in n.meta["output_of"]), None)


def free_name(graph: fx.Graph, name: str) -> str:
    """`name`, or name_2, name_3 and so on if a layer has it already."""
    taken = {node.target for node in graph.nodes}
    candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def call_instead(node: fx.Node, target: Callable, *args: Any, name: str = "layer") -> None:
    """Make the node call another operator, or a layer of this name."""
    if isinstance(target, nn.Module):
        node.op, node.target = "call_module", free_name(node.graph, name)
        node.meta["layer"] = target
    else:
        node.op, node.target = "call_function", target
    node.args, node.kwargs = args, {}


def insert(before: fx.Node, target: Callable, *args: Any, name: str = "layer") -> fx.Node:
    """A new node that makes such a call. It is taken to have the shape of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, name=name)
    node.meta = before.meta | {"output_of": ()}
    call_instead(node, target, *args, name=name)
    return node


def append(node: fx.Node, layer: nn.Module, name: str) -> fx.Node:
    """Insert a layer that keeps the shape, between a node and everything that uses it."""
    with node.graph.inserting_after(node):
        new = node.graph.call_module(name, (node,))
    node.replace_all_uses_with(new, lambda user: user is not new)
    new.meta = node.meta | {"layer": layer, "output_of": ()}
    return new


def bypass(node: fx.Node, successor: fx.Node) -> None:
    """Remove a node. Its users and its names go to the successor."""
    successor.meta["output_of"] += node.meta["output_of"]
    node.replace_all_uses_with(successor, lambda user: user is not successor)
    node.graph.erase_node(node)


def prune(graph: fx.Graph) -> None:
    """Remove the nodes that the output does not depend on."""
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def clone(graph: fx.Graph) -> fx.Graph:
    """A graph that can be rewritten without touching this one."""
    duplicate = copy.deepcopy(graph)
    duplicate.output_node().meta = dict(graph.output_node().meta)
    return duplicate


def once_per_graph(derive: Callable[..., fx.Graph]) -> Callable[..., fx.Graph]:
    """Remember the graph that a function derives from its first argument, while that one lives."""
    known: WeakKeyDictionary[fx.Graph, fx.Graph] = WeakKeyDictionary()

    @wraps(derive)
    def remembered(graph: fx.Graph, *others: Any) -> fx.Graph:
        if graph not in known:
            known[graph] = derive(graph, *others)
        return known[graph]

    return remembered


def build(graph: fx.Graph) -> fx.GraphModule:
    """The graph as a module, in which the original's module names can still be hooked."""
    graph = clone(graph)
    taken = {node.target for node in graph.nodes}
    for node in list(graph.nodes):
        for name in node.meta["output_of"]:
            if name not in taken:
                node = append(node, Marker(), name)
    layers = {n.target: n.meta["layer"] for n in graph.nodes if n.op in ("call_module", "get_attr")}
    module = fx.GraphModule(layers, graph).eval()
    module.meta["xaikit"] = True  # so `capture` reads this graph, and need not export it
    return module
