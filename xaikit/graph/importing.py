"""From an exported program to a graph in which each operation has one spelling."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from xaikit.graph import layers
from xaikit.graph.exporting import BATCH
from xaikit.graph.nodes import bypass, call_instead, free_name, input_node, insert, prune
from xaikit.graph.operations import arguments, operation, role
from xaikit.graph.walk import call

aten = torch.ops.aten
# These give the winners' places too, and a rule needs an operation with one result.
MAXIMA: dict[Any, Any] = {
    aten.max.dim: lambda x, dim, keepdim=False: (aten.amax.default, x, [dim], keepdim),
    aten.adaptive_max_pool1d.default: lambda *args: (F.adaptive_max_pool1d, *args),
    aten.adaptive_max_pool2d.default: lambda *args: (F.adaptive_max_pool2d, *args),
    aten.adaptive_max_pool3d.default: lambda *args: (F.adaptive_max_pool3d, *args),
}
SYNONYMS = {
    aten.view.default: aten.reshape.default,  # a view would fail on channels-last tensors
    aten.max.other: aten.maximum.default,
    aten.min.other: aten.minimum.default,
}
SHAPED_AS = {"view_as": aten.reshape, "reshape_as": aten.reshape, "expand_as": aten.expand}


def import_program(program: Any, result: Any, net: nn.Module) -> fx.Graph:
    """The graph of what `export` returned. Whatever depends on no input is computed now."""
    graph = fx.Graph()
    outputs = iter(graph.graph_copy(program.graph, {}))  # type: ignore[arg-type]
    graph.output(
        fx.node.map_aggregate(result, lambda x: next(outputs) if torch.is_tensor(x) else x)
    )
    weights = program.state_dict | program.constants
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for node in list(graph.nodes):
        node.meta = {"value": node.meta.get("val"), "output_of": (), **node.meta.get("custom", {})}
        if node.op == "placeholder" and names[node.name]:
            _make_constant(node, weights[names[node.name]].detach())
        elif node.op == "get_attr":  # the body of a block under autocast
            _make_constant(node, getattr(program.graph_module, node.target))
        elif "marks" in node.meta:
            node.args[0].meta["output_of"] += (node.meta["marks"],)
            graph.erase_node(node)

    (x,) = graph.find_nodes(op="placeholder")
    next(iter(graph.nodes)).prepend(x)
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if str(x.meta["value"].shape[0]) == str(BATCH):  # Python asked for len(x)
            node.args = fx.node.map_aggregate(node.args, lambda v, n=node: _any_batch(v, n))
        if not _compute_now(node):
            _make_out_of_place(node)
            _respell(node, net.get_submodule(node.meta.get("scope", "")))
    prune(graph)
    for node in graph.find_nodes(op="get_attr"):
        node.target = free_name(graph, "constant")
    for node in graph.nodes:
        del node.meta["value"]
    return graph


def _make_constant(node: fx.Node, value: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "get_attr", "", (), {}
    node.meta["layer"] = value


def _any_batch(value: Any, user: fx.Node) -> Any:
    """`x.view(len(x), -1)` must not fix the batch size."""
    if not isinstance(value, int) or not value or value % BATCH:
        return value
    batch = insert(user, aten.sym_size.int, input_node(user.graph), 0)
    return insert(user, operator.mul, batch, value // BATCH)


def _compute_now(node: fx.Node) -> bool:
    """Make a constant of a node that needs only constants, such as a standardised weight."""
    known = {n: n.meta["layer"] for n in node.all_input_nodes if n.op == "get_attr"}
    if operation(node).startswith("new_"):  # x.new_zeros(7, 7) needs only the type of x
        x: Any = node.args[0]
        known[x] = torch.empty(0, dtype=x.meta["value"].dtype, device=x.meta["value"].device)
    if is_constant := len(known) == len(node.all_input_nodes):
        _make_constant(node, call(node, known))
    return is_constant


def _make_out_of_place(node: fx.Node) -> None:
    """Export has every later use of the tensor read this node, except uses of other views."""
    schema = getattr(node.target, "_schema", None)
    if not (schema and schema.is_mutable and hasattr(aten, operation(node))):
        return
    if not node.users and getattr(node.args[0].target, "is_view", False):
        raise RuntimeError("it assigns to a part of a tensor")
    variants = getattr(aten, operation(node))
    for variant in (getattr(variants, name) for name in variants.overloads()):
        if _signature(variant._schema) == _signature(schema):
            node.target = variant
            return


def _signature(schema: Any) -> list[str]:
    return [str(argument.type) for argument in schema.arguments]


def _respell(node: fx.Node, owner: nn.Module) -> None:
    """Write the operation in its plainest way. `owner` is the module that called it."""
    name, value = operation(node), node.meta["value"]
    x: Any = node.args[0] if node.args else None
    is_cast = role(node) == "cast"
    if layer := _as_layer(node, owner):
        scope = node.meta.get("scope", "")
        is_own_module = scope and (layer is owner or hasattr(owner, "weight"))
        call_instead(node, layer, x, name=scope if is_own_module else f"{scope}.{name}".lstrip("."))
    elif role(node) in ("copy", "dropout") or is_cast and value.dtype == x.meta["value"].dtype:
        bypass(node, x)
    elif is_cast:
        call_instead(node, aten.to.dtype, x, value.dtype)
    elif node.target in SYNONYMS:
        node.target = SYNONYMS[node.target]
    elif name in SHAPED_AS:
        call_instead(
            node, SHAPED_AS[name].default, x, insert(node, aten.size.default, node.args[1])
        )
    elif node.target is aten.squeeze.default:  # it must spare a batch of one
        sizes = x.meta["value"].shape
        call_instead(node, aten.squeeze.dims, x, [i for i in range(1, len(sizes)) if sizes[i] == 1])
    elif name == "getitem" and x.target in MAXIMA and node.args[1] == 0:
        call_instead(node, *MAXIMA[x.target](*x.args))
    elif node.kwargs.get("device"):  # a new tensor must follow the model to other devices
        node.update_kwarg("device", insert(node, getattr, input_node(node.graph), "device"))


def _as_layer(node: fx.Node, owner: nn.Module) -> nn.Module | None:
    """A plain module for an operation with fixed weights."""
    if isinstance(owner, layers.ThresholdReLU | layers.BorderConv2d):
        return owner
    name, (x, *others) = operation(node), node.all_input_nodes
    is_weighted = name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "batch_norm")
    if not is_weighted or x is not node.args[0] or any(n.op != "get_attr" for n in others):
        return None
    given: Any = fx.map_arg(arguments(node), lambda n: None if n is x else n.meta["layer"])
    if name == "batch_norm":
        weights = [given[key] for key in ("running_mean", "running_var", "weight", "bias", "eps")]
        return None if given["training"] else layers.batch_norm(x.meta["value"].ndim, *weights)
    weight: Tensor | None = given.get("weight", given.get("other"))
    if weight is not None and name.startswith("conv"):
        return layers.convolution(*list(given.values())[1:])
    if weight is not None and weight.ndim == 2:
        return layers.linear(weight.T if name == "matmul" else weight, given.get("bias"))
    return None
