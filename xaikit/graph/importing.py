"""From an exported program to a graph in which each operation has one spelling."""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from xaikit.core.isolation import private_copy
from xaikit.graph import layers
from xaikit.graph.exporting import BATCH
from xaikit.graph.nodes import bypass, call_instead, free_name, input_node, insert, prune
from xaikit.graph.operations import arguments, operation, role
from xaikit.graph.walk import call

aten = torch.ops.aten
SYNONYMS = {
    aten.view.default: aten.reshape.default,  # a view would fail on channels-last tensors
    aten.max.other: aten.maximum.default,
    aten.min.other: aten.minimum.default,
}
# For a view, the operator that writes new values for it into the tensor that it is a view of.
SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.alias.default: aten.copy.default,
}


def import_program(program: Any, result: Any, net: nn.Module) -> fx.Graph:
    """The graph of what `export` returned. Whatever depends on no input is computed now."""
    graph = fx.Graph()
    outputs: Any = iter(_copy_opened(program.graph_module, graph, {}))
    graph.output(map_aggregate(result, lambda x: next(outputs) if torch.is_tensor(x) else x))
    weights = program.state_dict | program.constants
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for node in graph.nodes:
        node.meta = {"value": node.meta.get("val"), "output_of": (), **node.meta.get("custom", {})}
        if node.op == "placeholder" and names[node.name]:
            _make_constant(node, weights[names[node.name]].detach())

    (x,) = graph.find_nodes(op="placeholder")
    next(iter(graph.nodes)).prepend(x)
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if str(x.meta["value"].shape[0]) == str(BATCH):  # `len(x)` fixes even a symbol
            _free_batch_size(node)
        if not _compute_now(node):
            _make_out_of_place(node)
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        _respell(node, net.get_submodule(node.meta.get("scope", "")))
    prune(graph)
    for node in graph.find_nodes(op="get_attr"):
        node.target = free_name(graph, "constant")
    for node in graph.nodes:
        del node.meta["value"]
    return graph


def _copy_opened(module: Any, graph: fx.Graph, copies: dict[fx.Node, Any]) -> Any:
    """Copy the module's nodes, and return its outputs. A block under `no_grad` or `autocast` is
    exported as the call of a submodule, whose nodes take its place."""
    for node in module.graph.nodes:
        if node.op == "get_attr":
            copies[node] = getattr(module, node.target)
        elif node.op == "output":
            return fx.map_arg(node.args[0], copies.__getitem__)
        elif operation(node).startswith("wrap_with_"):
            body, *inputs = (copies[arg] for arg in node.args if isinstance(arg, fx.Node))
            given = zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True)
            results = _copy_opened(body, graph, dict(given))
            copies.update({user: results[user.args[1]] for user in node.users})
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)


def _make_constant(node: fx.Node, value: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "get_attr", "", (), {}
    node.meta["layer"] = value


def _free_batch_size(node: fx.Node) -> None:
    """Look for the batch size among sizes, as in `x.view(43, -1)`, and not in `x.clamp(0, 43)`."""
    schema = getattr(node.target, "_schema", None)
    for i, argument in enumerate(schema.arguments[: len(node.args)] if schema else []):
        if "int" in str(argument.type) or operation(node) == "arange":
            node.update_arg(i, map_aggregate(node.args[i], partial(_any_batch, node)))


def _any_batch(user: fx.Node, value: Any) -> Any:
    """A multiple of the exported batch size is computed from the input instead."""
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
    """Export has later uses of a changed tensor read this node, but not uses of a larger one."""
    schema = getattr(node.target, "_schema", None)
    if not (schema and schema.is_mutable and hasattr(aten, operation(node))):
        return
    variants, types = getattr(aten, operation(node)), [a.type for a in schema.arguments]
    for variant in (getattr(variants, name) for name in variants.overloads()):
        if [a.type for a in variant._schema.arguments] == types:
            node.target = variant

    view: Any = node.args[0]
    while view.target in SCATTERS:
        whole, *place = view.args
        node = insert(node.next, SCATTERS[view.target], whole, node, *place)
        node.meta["value"] = whole.meta["value"]
        whole.replace_all_uses_with(node, lambda user, new=node: user > new)
        view = whole
    if not node.users and getattr(view.target, "is_view", False):
        raise RuntimeError("it changes a tensor through a reshaped view")


def _respell(node: fx.Node, owner: nn.Module) -> None:
    """Write the operation in its plainest way. `owner` is the module that called it."""
    name, value = operation(node), node.meta["value"]
    x: Any = node.args[0] if node.args else None
    is_cast = role(node) == "cast"
    if layer := _as_layer(node, owner):
        scope = node.meta.get("scope", "")
        is_module = isinstance(owner, layers.ThresholdReLU) or hasattr(owner, "weight")
        label = scope if scope and is_module else f"{scope}.{name}".lstrip(".")
        call_instead(node, layer, x, name=label)
    elif role(node) in ("copy", "dropout") or is_cast and value.dtype == x.meta["value"].dtype:
        bypass(node, x)
    elif is_cast:
        call_instead(node, aten.to.dtype, x, value.dtype)
    elif node.target in SYNONYMS:
        node.target = SYNONYMS[node.target]
    elif name == "copy":  # which has no gradient
        call_instead(node, aten.expand.default, node.args[1], insert(node, aten.size.default, x))
    elif name in ("view_as", "reshape_as", "expand_as"):  # the other tensor gives only its size
        size = insert(node, aten.size.default, node.args[1])
        call_instead(node, (aten.expand if name == "expand_as" else aten.reshape).default, x, size)
    elif node.target is aten.squeeze.default:  # it must spare a batch of one
        sizes = x.meta["value"].shape
        call_instead(node, aten.squeeze.dims, x, [i for i in range(1, len(sizes)) if sizes[i] == 1])
    elif name == "getitem" and node.args[1] == 0 and x.target is aten.max.dim:  # without indices
        call_instead(node, aten.amax.default, x.args[0], [x.args[1]], *x.args[2:])
    elif name == "getitem" and node.args[1] == 0 and role(x) == "pool":
        call_instead(node, getattr(F, operation(x)), *x.args)
    elif node.kwargs.get("device"):  # a new tensor must follow the model to other devices
        node.update_kwarg("device", insert(node, getattr, input_node(node.graph), "device"))


def _as_layer(node: fx.Node, owner: nn.Module) -> nn.Module | None:
    """A plain module for an operation with fixed weights."""
    if isinstance(owner, layers.ThresholdReLU | layers.BorderConv2d):
        return private_copy(owner).requires_grad_(False)
    name, (x, *others) = operation(node), node.all_input_nodes
    is_weighted = name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "batch_norm")
    is_weighted = is_weighted or name.startswith("conv_transpose")
    if not is_weighted or x is not node.args[0] or any(n.op != "get_attr" for n in others):
        return None
    given: Any = fx.map_arg(arguments(node), lambda n: None if n is x else n.meta["layer"])
    if name == "batch_norm":
        weights = [given[key] for key in ("running_mean", "running_var", "weight", "bias", "eps")]
        return None if given["training"] else layers.batch_norm(x.meta["value"].ndim, *weights)
    weight: Tensor | None = given.get("weight", given.get("other"))
    if name.startswith("conv_transpose"):
        return layers.transposed_convolution(**dict(list(given.items())[1:]))
    if weight is not None and name.startswith("conv"):
        return layers.convolution(*list(given.values())[1:])
    if weight is not None and weight.ndim == 2:
        return layers.linear(weight.T if name == "matmul" else weight, given.get("bias"))
    return None
