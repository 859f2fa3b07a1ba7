"""Normalisation layers and other compound operations, spelled out as sums, products and quotients.

LRP and DeepLift then need no rules for them, and treat them as they would a hand-written copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from xaikit.graph.capture import note_shapes
from xaikit.graph.nodes import bypass, clone, once_per_graph
from xaikit.graph.operations import arguments, operation

aten = torch.ops.aten
add, subtract, multiply, divide = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
mean = partial(aten.mean.dim, keepdim=True)
square, root = aten.square.default, aten.sqrt.default


@once_per_graph
def spelled_out(graph: fx.Graph, example: Tensor) -> fx.Graph:
    """The graph without compound operations. `example` is a batch of two of its inputs."""
    graph = clone(graph)
    if not any(map(_spelling, graph.nodes)):
        return graph
    as_proxy: Any = partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    for node in list(graph.nodes):
        if spell := _spelling(node):
            given: Any = fx.map_arg(arguments(node), as_proxy)
            x, *_ = given.values()
            with graph.inserting_before(node):
                result = spell(x, x.node.meta["shape"], given)
            _adopt_new_nodes(node)
            if isinstance(result, tuple):  # each user picks one of the results
                for user in list(node.users):
                    _replace(user, result[user.args[1]].node)  # type: ignore[call-overload]
                graph.erase_node(node)
            else:
                _replace(node, result.node)
    note_shapes(graph, example)
    return graph


def _replace(old: fx.Node, new: fx.Node) -> None:
    bypass(old, new)
    new.meta["shape"] = old.meta["shape"]
    new.name = old.name  # by which it is found in the graph that this came from


def _adopt_new_nodes(node: fx.Node) -> None:
    """Those just before this one belong to its module."""
    new = node.prev
    while "output_of" not in new.meta:
        new.meta = {"output_of": (), "scope": node.meta.get("scope")}
        new = new.prev


def _spelling(node: fx.Node) -> Callable | None:
    if operation(node) not in SPELLINGS or not node.meta["data"]:
        return None
    given = arguments(node)
    order = given.get("ord", given.get("p"))
    if order not in (2, None, "fro") or not given.get("use_input_stats", True):
        return None
    if operation(node) == "linalg_norm" and order == 2 and len(given["dim"] or ()) != 1:
        return None  # of a matrix, that is the largest singular value
    return SPELLINGS[operation(node)]


# Each takes the input, its shape, and all the operator's arguments by name.


def layer_norm(x: Any, shape: torch.Size, given: dict) -> Any:
    dims = list(range(-len(given["normalized_shape"]), 0))
    y = _over_rms(subtract(x, mean(x, dims)), dims, given["eps"])
    return _affine(y, given["weight"], given["bias"])


def rms_norm(x: Any, shape: torch.Size, given: dict) -> Any:
    dims = list(range(-len(given["normalized_shape"]), 0))
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    return _affine(_over_rms(x, dims, eps), given["weight"], None)


def group_norm(x: Any, shape: torch.Size, given: dict) -> Any:
    """InstanceNorm is the same, with a group for each channel."""
    groups, dims = given.get("num_groups", shape[1]), list(range(2, len(shape) + 1))
    x = aten.unflatten.int(x, 1, [groups, -1])
    y = aten.flatten.using_ints(_over_rms(subtract(x, mean(x, dims)), dims, given["eps"]), 1, 2)
    per_channel = [-1] + [1] * (len(shape) - 2)
    weight, bias = (
        None if given[name] is None else aten.reshape.default(given[name], per_channel)
        for name in ("weight", "bias")
    )
    return _affine(y, weight, bias)


def length(x: Any, shape: torch.Size, given: dict) -> Any:
    return root(aten.sum.dim_IntList(square(x), given.get("dim"), given.get("keepdim", False)))


def variance(x: Any, shape: torch.Size, given: dict) -> Any:
    dims = given.get("dim") or list(range(len(shape)))
    correction = given.get("unbiased", given.get("correction"))
    count = torch.Size(shape[dim] for dim in dims).numel()
    squares = square(subtract(x, mean(x, dims)))
    total = aten.sum.dim_IntList(squares, dims, given.get("keepdim", False))
    return divide(total, count - (1 if correction is None else correction))


def variance_and_mean(x: Any, shape: torch.Size, given: dict) -> tuple:
    average = aten.mean.dim(x, given.get("dim"), given.get("keepdim", False))
    return variance(x, shape, given), average


def deviation_and_mean(x: Any, shape: torch.Size, given: dict) -> tuple:
    squared, average = variance_and_mean(x, shape, given)
    return root(squared), average


def cosine(x: Any, shape: torch.Size, given: dict) -> Any:
    pair = given["x1"], given["x2"]
    ndim = max(len(y.node.meta["shape"]) for y in pair)
    along = {"dim": [given["dim"] % ndim - ndim], "keepdim": True}  # from the end, as broadcast
    a, b = (divide(y, aten.clamp_min.default(length(y, shape, along), given["eps"])) for y in pair)
    return aten.sum.dim_IntList(multiply(a, b), [given["dim"]])


def glu(x: Any, shape: torch.Size, given: dict) -> Any:
    half = shape[given["dim"]] // 2
    signal, gate = (aten.narrow.default(x, given["dim"], start, half) for start in (0, half))
    return multiply(signal, aten.sigmoid.default(gate))


def _over_rms(x: Any, dims: list[int], eps: float) -> Any:
    return divide(x, root(add(mean(square(x), dims), eps)))


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else multiply(x, weight)
    return x if bias is None else add(x, bias)


def _plus_product(product: Callable, x: Any, shape: torch.Size, given: dict) -> Any:
    """addcmul, addmm and baddbmm."""
    _, first, second, *_ = given.values()
    factor = given.get("value", given.get("alpha"))
    return add(multiply(x, given.get("beta", 1)), multiply(product(first, second), factor))


SPELLINGS: dict[str, Callable] = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "instance_norm": group_norm,
    "linalg_vector_norm": length,
    "linalg_norm": length,
    "norm": length,
    "var": variance,
    "std": lambda *inputs: root(variance(*inputs)),
    "var_mean": variance_and_mean,
    "std_mean": deviation_and_mean,
    "cosine_similarity": cosine,
    "glu": glu,
    "addcmul": partial(_plus_product, multiply),
    "addmm": partial(_plus_product, aten.matmul.default),
    "baddbmm": partial(_plus_product, aten.matmul.default),
}
