"""Running a set of rules over a model, so that positive relevance speaks for the class."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, fx

from xaikit.explainers.rules import (
    alpha2_beta1_rule,
    epsilon_rule,
    signed_pass_rule,
    where_positive,
    z_plus_rule,
)
from xaikit.graph.linearizing import linearized
from xaikit.graph.operations import (
    bounds,
    consumers,
    has_weights,
    head_of,
    is_in_body,
    kind,
    operation,
    sources,
)
from xaikit.graph.spelling import spelled_out
from xaikit.graph.walk import Rule, Rules, pass_rule, run
from xaikit.model.large_jobs import jobs_precision
from xaikit.model.working import WorkingCopy, derivative, select


def graph_of(model: WorkingCopy) -> fx.Graph:
    """The model's graph, with gates, attention weights and divisors held constant."""
    return linearized(spelled_out(model.graph, model.graph_input(model.example)))


def propagate(model: WorkingCopy, images: Tensor, target: Tensor, rules: Rules) -> Tensor:
    """LRP from a relevance of +1 or -1, the logit's sign."""
    return input_relevance(model, images, target, with_head(graph_of(model), rules), signed_logit)


def signed_logit(logits: Tensor, target: Tensor) -> Tensor:
    """The logit's magnitude, whose gradient is its sign. Zero counts as positive."""
    logit = select(logits, target)
    return logit.where(logit >= 0, -logit)


def with_head(graph: fx.Graph, rules: Rules) -> Rules:
    """The epsilon rule divides by the logit, and so takes its sign out again. Other rules would
    not, so it stands in for them in the head, wherever they would turn the evidence round."""
    in_head: dict[fx.Node, Rule] = {}
    for node in [node for node in graph.nodes if sources(node) and rules(node) is pass_rule]:
        if _is_offset(node) and rules(sources(node)[0]) not in (z_plus_rule, alpha2_beta1_rule):
            in_head[node] = signed_pass_rule
    for node in head_of(graph):
        if is_in_body(node):
            in_head[node] = partial(where_positive, rules(node))
        elif rules(node) is pass_rule and kind(node) in ("batch_norm", "activation"):
            in_head[node] = pass_rule if bounds(node) else epsilon_rule
    return lambda node: in_head.get(node) or rules(node)


def _is_offset(node: fx.Node) -> bool:
    """Whether the node is an activation that is not 0 at 0, or a BatchNorm of a head's features."""
    if kind(node) == "batch_norm":
        is_for_head = all(has_weights(user) and not is_in_body(user) for user in _next_layers(node))
        return is_for_head and node.meta["shape"][2:].numel() == 1
    return operation(node) in ("sigmoid", "hardsigmoid", "softplus", "log_sigmoid", "exp")


def _next_layers(node: fx.Node) -> list[fx.Node]:
    users = consumers(node)
    return [n for user in users for n in (_next_layers(user) if kind(user) == "move" else [user])]


def input_relevance(
    model: WorkingCopy, images: Tensor, target: Tensor, rules: Rules, start: Callable
) -> Tensor:
    """The relevance of the input. It passes through the model's normalisation unchanged."""
    inputs = model.graph_input(images).detach().requires_grad_()
    graph = graph_of(model)
    with jobs_precision(images):
        relevance = derivative(start(run(graph, inputs, rules), target), inputs)
    return relevance.flip(1) if model.is_bgr else relevance
