"""A network's graph, checked against the network."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from xaikit.core.errors import NotApplicable
from xaikit.core.isolation import private_copy, trial_run
from xaikit.graph.activations import name_activations
from xaikit.graph.exporting import export
from xaikit.graph.importing import import_program
from xaikit.graph.layers import channels_last
from xaikit.graph.nodes import bypass
from xaikit.graph.operations import ENTRIES, operation, role
from xaikit.graph.walk import run, tensors_in

TOLERANCE = 1e-4  # of the largest output


def capture(net: nn.Module, example: Tensor, pick: Callable = lambda result: result) -> fx.Graph:
    """The graph of `pick(net(x))` for inputs shaped as the example's, in batches of any size.

    `net` is run, so it must be a private copy in eval mode.
    """
    try:
        with trial_run():
            if graph := _carried_graph(net):
                return _checked(graph, net, example, pick)
            pick(net(example.clone()))  # some networks fill a cache in their first call
            with suppress(Exception):
                return _checked(_exported(net, example, pick, symbolic=False), net, example, pick)
            return _checked(_exported(net, example, pick, symbolic=True), net, example, pick)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if "DataDependent" in type(error).__name__:
            cause = "it branches on the values in a tensor"
        raise NotApplicable(
            f"This model cannot be captured as a graph ({cause}). Canonization, the rule-based "
            "explainers, attention rollout, DeepLift, Guided Backprop and Deconvolution need one; "
            "the other gradient, CAM and perturbation explainers do not."
        ) from error


def _exported(net: nn.Module, example: Tensor, pick: Callable, symbolic: bool) -> fx.Graph:
    return import_program(*export(private_copy(net), example, pick, symbolic), net)


def _checked(graph: fx.Graph, net: nn.Module, example: Tensor, pick: Callable) -> fx.Graph:
    note_shapes(graph, example)
    name_activations(graph, example.device)
    outputs = run(graph, channels_last(example))
    expected = pick(net(example.clone()))  # last, so that hooks end on real tensors
    if not (gap := difference(outputs, expected)) <= TOLERANCE:
        raise RuntimeError(f"its graph gives other outputs, by {gap:.1e} of their scale")
    return graph


def difference(outputs: Any, expected: Any) -> float:
    """The largest gap between two results, as a fraction of the largest expected output."""
    pairs = zip(tensors_in(outputs), tensors_in(expected), strict=True)
    gaps = [(a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in pairs]
    return float(torch.stack(gaps).detach().max())


def _carried_graph(net: nn.Module) -> fx.Graph | None:
    """The graph that `build` made this module of, with the layers that it has now."""
    if not (isinstance(net, fx.GraphModule) and net.meta.get("xaikit")):
        return None
    if any(module._forward_hooks or module._forward_pre_hooks for module in net.modules()):
        return None
    net = private_copy(net).requires_grad_(False)
    graph: Any = net.graph
    graph.owning_module = None
    for node in list(graph.nodes):
        node.meta = {"output_of": (), "scope": node.meta.get("scope")}
        if node.op in ("call_module", "get_attr"):
            node.meta["layer"] = layer = attrgetter(node.target)(net)
        if node.op == "call_module":
            if operation(node) not in ENTRIES or getattr(layer, "padding_mode", "zeros") != "zeros":
                return None  # the user has put in a layer of their own
            node.meta["output_of"] = () if operation(node) == "SizeCheck" else (node.target,)
            if role(node) == "copy":
                bypass(node, node.args[0])
    return graph if isinstance(graph.output_node().args[0], fx.Node) else None


def note_shapes(graph: fx.Graph, example: Tensor) -> None:
    """Run the graph to fill in each node's "shape" and "data"."""
    run(graph, channels_last(example), hook=_note_shape)


def _note_shape(node: fx.Node, value: Any) -> Any:
    from_input = node.op == "placeholder" or any(n.meta["data"] for n in node.all_input_nodes)
    node.meta["data"] = from_input and role(node) != "size"
    node.meta["shape"] = value.shape if isinstance(value, Tensor) else None
    return value
