"""The three ways to fold a BatchNorm away. At test time it is x -> s * x + t, per channel."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from xaikit.graph.layers import ThresholdReLU, batch_norm, per_channel, with_weights
from xaikit.graph.nodes import bypass, call_instead
from xaikit.graph.operations import (
    acts_on_channels,
    arguments,
    bounds,
    consumers,
    describe,
    kind,
    operation,
    role,
    sources,
)

Affine = tuple[Tensor, Tensor]


class Blocked(Exception):
    """Why a BatchNorm cannot be folded in some way."""


# Tensors and single layers


def scale_and_shift(norm: Any) -> Affine:
    """s = weight / sqrt(variance + eps) and t = bias - s * mean."""
    s = _exact(norm.weight) / torch.sqrt(_exact(norm.running_var) + norm.eps)
    return s, _exact(norm.bias) - s * _exact(norm.running_mean)


def fold_after(layer: Any, s: Tensor, t: Tensor) -> nn.Module:
    """Fold 1: s * (W x + b) + t = (s W) x + (s b + t)."""
    weight, bias, border = _weights(layer)
    rows = per_channel(s, weight.ndim + 1)
    border = None if border is None else rows * border
    return with_weights(layer, rows * weight, s * bias + t, border)


def fold_before(layer: Any, s: Tensor, t: Tensor) -> nn.Module:
    """Fold 2: W (s x + t) + b = (W s) x + (W t + b).

    Zero padding is added after t, so near the border only part of the kernel meets t.
    """
    weight, bias, border = _weights(layer)
    groups = getattr(layer, "groups", 1)

    def by_input(values: Tensor) -> Tensor:
        table = values.view(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
        return table.view(*table.shape, *[1] * (weight.ndim - 2))

    response = (weight * by_input(t)).sum(1, keepdim=True)
    padding = getattr(layer, "padding", "valid")
    if padding == "valid" or not any(padding):
        return with_weights(layer, weight * by_input(s), bias + response.flatten(1).sum(1))
    if weight.ndim != 4:
        raise Blocked("it feeds a zero-padded convolution that is not two-dimensional")
    border = response if border is None else border + response
    return with_weights(layer, weight * by_input(s), bias, border)


def move_kink(low: Tensor, high: Tensor, s: Tensor, t: Tensor) -> tuple[ThresholdReLU, Affine]:
    """Fold 3: ReLU(s x + t) = s g(x) + t, where g keeps x if s x + t > 0, and else gives -t / s.

    A ReLU clamps between low = 0 and high = infinity. A negative s swaps the two bounds, and
    with s = 0 the channel is the constant ReLU(t).
    """
    dead = s.abs() < 1e-20  # t / s must fit a float32
    kinks = torch.stack([(low - t) / s, (high - t) / s])
    g = ThresholdReLU(kinks.amin(0).where(~dead, -math.inf), kinks.amax(0).where(~dead, math.inf))
    return g, (s.where(~dead, 0), t.where(~dead, t.clamp(low, high)))


def _exact(values: Tensor | float) -> Tensor:
    return torch.as_tensor(values).detach().cpu().double()


def _weights(layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    weight = _exact(layer.weight)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else _exact(layer.bias)
    return weight, bias, _exact(layer.border) if hasattr(layer, "border") else None


# Graphs


def fold_batch_norms(graph: fx.Graph, forward: bool = True) -> list[tuple[str, str, str, str]]:
    """Fold in place, first all that follow a layer and then the rest. Returns the report's rows."""
    rows = {}
    reasons: dict[fx.Node, list[str]] = {}
    norms = [node for node in graph.nodes if kind(node) == "batch_norm"]
    for fold in (fold_backward, fold_forward) if forward else (fold_backward,):
        for norm in (norm for norm in norms if norm not in rows):
            try:
                changed = fold(norm)
            except Blocked as reason:
                reasons[norm] = [*reasons.get(norm, []), str(reason)]
                continue
            into = [str(node.target) for node in changed if kind(node) != "activation"]
            how = "before layer" if len(into) == len(changed) else "through ReLU"
            how = "after layer" if fold is fold_backward else how
            rows[norm] = (str(norm.target), how, ", ".join(into), "")
    left = [(str(n.target), "left", "", ", and ".join(reasons[n])) for n in norms if n not in rows]
    for node in graph.nodes:
        if operation(node) == "batch_norm":
            left.append((describe(node), "left", "", "it normalises by each batch's statistics"))
    return [rows[norm] for norm in norms if norm in rows] + left


def fold_backward(norm: fx.Node) -> list[fx.Node]:
    """Fold a BatchNorm into the layer that feeds it, and return that layer's node."""
    (node,) = sources(norm)
    if not acts_on_channels(node):
        raise Blocked(f"it follows {describe(node)}")
    if len(consumers(node)) > 1:
        raise Blocked(f"the output of {describe(node)} is also used elsewhere")
    node.meta["layer"] = fold_after(node.meta["layer"], *scale_and_shift(norm.meta["layer"]))
    bypass(norm, node)
    return [node]


def fold_forward(norm: fx.Node) -> list[fx.Node]:
    """Carry a BatchNorm's s and t downstream until layers absorb them; return the changed nodes.

    Nothing changes unless every path ends in such a layer.
    """
    owed = {norm: scale_and_shift(norm.meta["layer"])}  # true value = s * new value + t
    changed: dict[fx.Node, nn.Module] = {}
    for node in norm.graph.nodes:
        if not node.meta["data"] or owed.keys().isdisjoint(sources(node)):
            continue
        if role(node) == "concatenate":
            owed[node] = _concatenate(node, owed)
            continue
        s, t = owed[next(source for source in sources(node) if source in owed)]
        if acts_on_channels(node):
            changed[node] = fold_before(node.meta["layer"], s, t)
        elif kind(node) == "batch_norm":
            changed[node] = _compose(node, s, t)
        elif interval := bounds(node):
            g, owed[node] = move_kink(_exact(interval[0]), _exact(interval[1]), s, t)
            changed[node] = g.to(norm.meta["layer"].weight)
        else:
            owed[node] = _carry(node, s, t)

    name = str(norm.target)
    bypass(norm, *sources(norm))
    for node, layer in changed.items():
        if node.op != "call_module":
            call_instead(node, layer, *sources(node), name=name)
        node.meta["layer"] = layer
    return list(changed)


def _compose(node: fx.Node, s: Tensor, t: Tensor) -> nn.Module:
    """One BatchNorm that does the work of s * x + t and then this one."""
    layer = node.meta["layer"]
    s2, t2 = scale_and_shift(layer)
    weights = (0 * s, 0 * s + 1, s2 * s * math.sqrt(1 + layer.eps), s2 * t + t2)
    mean, variance, weight, bias = (values.to(layer.weight) for values in weights)
    return batch_norm(len(node.meta["shape"]), mean, variance, weight, bias, layer.eps)


def _concatenate(node: fx.Node, owed: dict[fx.Node, Affine]) -> Affine:
    if arguments(node)["dim"] % len(node.meta["shape"]) != 1:
        raise Blocked(f"it feeds {describe(node)}, which does not join channels")
    parts = []
    for part in arguments(node)["tensors"]:
        ones = torch.ones(part.meta["shape"][1], dtype=torch.float64)
        parts.append(owed.get(part, (ones, 0 * ones)))
    return torch.cat([s for s, _ in parts]), torch.cat([t for _, t in parts])


def _carry(node: fx.Node, s: Tensor, t: Tensor) -> Affine:
    """s and t on the far side of an operation that commutes with them."""
    before, after = sources(node)[0].meta["shape"], node.meta["shape"]
    keeps_channels = after is not None and before[:2] == after[:2]
    if role(node) == "reshape" and after[0] == before[0]:
        if keeps_channels:
            return s, t
        if len(after) == 2:
            return s.repeat_interleave(after[1] // len(s)), t.repeat_interleave(after[1] // len(s))
    if keeps_channels and _commutes(node, len(before)):
        if kind(node) == "maximum" and (s < 0).any():
            raise Blocked(f"a negative scale would turn {describe(node)} into a minimum")
        return s, t
    raise Blocked(f"it feeds {describe(node)}")


def _commutes(node: fx.Node, ndim: int) -> bool:
    """Whether the node works within channels, and leaves a constant channel as it is."""
    if role(node) == "reduce":
        dims = arguments(node).get("dim") or [0]
        return all(dim % ndim > 1 for dim in dims)
    if role(node) == "pad":
        return arguments(node).get("mode", "constant") != "constant"
    if role(node) != "pool" or not operation(node).endswith(f"{ndim - 2}d"):
        return role(node) == "resize"
    if kind(node) == "maximum":
        return True
    given = arguments(node)
    counts_zeros = any(given.get("padding", ())) and given["count_include_pad"]
    return not counts_zeros and not given.get("divisor_override")
