"""A faster graph with the same outputs, for results that depend on the function alone."""

import torch
from torch import fx

from xaikit.graph.folding import fold_batch_norms
from xaikit.graph.nodes import clone
from xaikit.graph.operations import consumers, kind, role, sources

aten = torch.ops.aten


def optimize(graph: fx.Graph) -> fx.Graph:
    """Fold BatchNorm into the layer before it, and reuse memory wherever that is safe.

    A node whose value changes by this is no longer listed as any module's output.
    """
    graph = clone(graph)
    for node in list(graph.nodes):
        if kind(node) == "batch_norm":
            sources(node)[0].meta["output_of"] = ()
        elif (kind(node), role(node)) == ("maximum", "pool"):
            _pool_first(sources(node)[0], node)
    fold_batch_norms(graph, forward=False)
    for node in graph.nodes:
        if node.target is aten.relu.default and _is_spare(node.args[0]):
            node.target = aten.relu_.default
        elif node.target is aten.add.Tensor and _is_plain_sum(node) and _is_spare(node.args[0]):
            node.target = aten.add_.Tensor
    return graph


def _pool_first(relu: fx.Node, pool: fx.Node) -> None:
    """ReLU and a max pool commute, and the pool leaves the ReLU a quarter of the work."""
    if relu.target is aten.relu.default and len(relu.users) == 1:
        pool.replace_all_uses_with(relu)
        pool.replace_input_with(relu, sources(relu)[0])
        relu.args = (pool,)
        relu.meta, pool.meta = pool.meta, pool.meta | {"output_of": ()}
        pool.append(relu)


def _is_plain_sum(node: fx.Node) -> bool:
    shapes = {source.meta["shape"] for source in sources(node)}
    return kind(node) == "sum" and len(shapes) == 1


def _is_spare(node: fx.Node) -> bool:
    """Whether the node's one user may overwrite its result: it is new, and autograd keeps none."""
    return kind(node) in ("convolution", "batch_norm", "sum") and len(consumers(node)) == 1
