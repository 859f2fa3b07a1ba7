"""A graph's residual blocks and attention layers, and how their tensors lie over the image."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx

from xaikit.graph.grids import Grid
from xaikit.graph.nodes import build, clone
from xaikit.graph.operations import consumers, is_in_body, kind, operation, role, sources
from xaikit.graph.trace import Trace


def block_inputs(graph: fx.Graph) -> list[fx.Node]:
    """The input of each block. A block is a numbered module, such as blocks.3, that adds two
    signals. In a network without any, each layer of the body is a block."""
    adds = [node for node in graph.nodes if (kind(node), role(node)) == ("sum", "add")]
    blocks = dict.fromkeys(filter(None, (_numbered_module(node) for node in adds)))
    firsts = [next(n for n in graph.nodes if sources(n) and _is_within(n, b)) for b in blocks]
    firsts = firsts or [node for node in graph.nodes if is_in_body(node)]
    return sorted({sources(node)[0] for node in firsts})


def _numbered_module(node: fx.Node) -> str:
    """The innermost of the modules round the node whose name ends in a number."""
    parts = (node.meta.get("scope") or "").split(".")
    while parts and not parts[-1][-1:].isdecimal():
        parts.pop()
    return ".".join(parts)


def _is_within(node: fx.Node, module: str) -> bool:
    return f"{node.meta.get('scope')}.".startswith(f"{module}.")


def attention_layers(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each node that takes a mean of values under a softmax's weights, with those values."""
    found: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if kind(node) == "attention":
            found[node] = node.args[2]
        elif kind(node) == "product" and operation(node) in ("matmul", "bmm"):
            weights: Any = node.args[0]
            while kind(weights) == "move" and len(consumers(weights)) == 1:
                weights = sources(weights)[0]
            if role(weights) == "softmax":
                found[node] = node.args[1]
    return found


def grids_at(
    graph: fx.Graph, nodes: Iterable[fx.Node], images: Tensor, prepare: Callable
) -> list[Grid | None]:
    """The layout of each node's result, measured on these images. `prepare` makes them inputs."""
    positions = {node: i for i, node in enumerate(graph.nodes)}
    wanted, graph = [positions[node] for node in nodes], clone(graph)
    for i, node in enumerate(graph.nodes):
        node.meta["output_of"] = (f"marked_{i}",) if i in wanted else ()
    module = build(graph)
    trace = Trace(lambda x: module(prepare(x)), module, images)
    return [trace.calls[f"marked_{i}"][0].grid for i in wanted]
