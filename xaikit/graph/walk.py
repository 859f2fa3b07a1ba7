"""One pass forward through a graph and one back, with chosen nodes following rules of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from xaikit.core.errors import NotApplicable
from xaikit.graph import layers
from xaikit.graph.kernels import with_right_gradient
from xaikit.graph.operations import describe, sources


@dataclass
class Step:
    """One operation as it ran: what a rule sees on the way back."""

    node: fx.Node
    inputs: dict[fx.Node, Tensor]
    output: Tensor
    parts: Sequence[Any] = ()  # what the rule's own `parts` gave, if it has that

    @property
    def x(self) -> Tensor:
        """The input of an operation that has only one."""
        return next(iter(self.inputs.values()))

    def backward(self, upstream: Tensor) -> tuple[Tensor, ...]:
        """The ordinary backward pass through this one operation."""
        inputs = list(self.inputs.values())
        return torch.autograd.grad(self.output, inputs, upstream, retain_graph=True)


# A rule turns what arrives at a step's output into what arrives at its input, or at each of them.
# It may have a function `parts(node, x)`, for two things whose `output`s add up to the node's.
Rule = Callable[[Step, Tensor], Tensor | Sequence[Tensor | None]]
Rules = Callable[[fx.Node], Rule | None]  # None: the gradient will do
Hook = Callable[[fx.Node, Any], Any]  # sees each node's value, and returns the one to go on with


def pass_rule(step: Step, upstream: Tensor) -> Tensor:
    """What arrives goes on unchanged, for an operation that treats each number by itself."""
    return upstream.sum_to_size(step.x.shape)


def no_rule(step: Step, upstream: Tensor) -> Tensor:
    raise NotApplicable(
        f"There is no propagation rule for {describe(step.node)}. Use an explainer that needs "
        "none, such as integrated_gradients, grad_cam or occlusion."
    )


def run(graph: fx.Graph, x: Tensor, rules: Rules | None = None, hook: Hook | None = None) -> Any:
    """The graph's output. Autograd then takes the rules' way back wherever a node has one."""
    values: dict[fx.Node, Any] = {}
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "placeholder":
            value = x
        else:
            value = _call_with_rule(node, values, rules) if rules else call(node, values)
        values[node] = hook(node, value) if hook else value
        for source in node.all_input_nodes:
            if last_use[source] is node:
                del values[source]
    return value


def call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """Compute one node from the values of those before it."""
    args: Any = fx.map_arg(node.args, values.__getitem__)
    if callable(node.target):
        kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
        return with_right_gradient(node.target, *args, **kwargs)
    if node.op == "output":
        return args[0]
    layer = node.meta["layer"]
    return layers.call_frozen(layer, *args) if node.op == "call_module" else layer


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return [item for item in found if isinstance(item, Tensor)]


def _call_with_rule(node: fx.Node, values: dict[fx.Node, Any], rules: Rules) -> Any:
    live = [n for n in sources(node) if getattr(values[n], "requires_grad", False)]
    if node.op == "output" or not (node.meta["data"] and live and (rule := rules(node))):
        return call(node, values)
    if node.meta["shape"] is None:  # it has several results, and no rule is made for that
        results = call(node, values)
        for part in (part for part in tensors_in(results) if part.requires_grad):
            part.register_hook(partial(no_rule, Step(node, {}, part.detach())))
        return results
    if rule is pass_rule and values[live[0]].shape[1:] == node.meta["shape"][1:]:
        return _Passed.apply(values[live[0]], lambda: call(node, values))
    leaves = {source: values[source].detach().requires_grad_() for source in live}
    if split := getattr(rule, "parts", None):
        parts = split(node, leaves[live[0]])
        output = torch.add(*(part.output.detach() for part in parts))
        return _Ruled.apply(Step(node, leaves, output, parts), rule, values[live[0]])
    local = {source: values[source] for source in node.all_input_nodes} | leaves
    return _Ruled.apply(Step(node, leaves, call(node, local)), rule, *map(values.get, live))


class _Ruled(torch.autograd.Function):
    """Passes a step's output on, and hands its backward pass to a rule."""

    @staticmethod
    def forward(ctx: Any, step: Step, rule: Rule, *inputs: Tensor) -> Tensor:
        ctx.step, ctx.rule = step, rule
        return step.output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:  # type: ignore[override]
        result = ctx.rule(ctx.step, upstream)
        del ctx.step
        return None, None, *([result] if isinstance(result, Tensor) else result)


class _Passed(torch.autograd.Function):
    """`pass_rule`, without the memory that a step would hold."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:  # type: ignore[override]
        return upstream, None
