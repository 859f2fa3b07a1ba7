"""Explainers that change the gradient where it crosses a nonlinear operation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from xaikit.core.errors import NotApplicable
from xaikit.core.methods import explainer
from xaikit.explainers.needs import require_rules
from xaikit.graph.operations import consumers, is_gate, kind, operands, role
from xaikit.graph.spelling import spelled_out
from xaikit.graph.walk import Rule, Rules, Step, call, no_rule, run
from xaikit.model.fills import Baseline, filler
from xaikit.model.large_jobs import jobs_precision
from xaikit.model.working import WorkingCopy, derivative, select


def deeplift_rules(model: WorkingCopy) -> None:
    require_rules(spelled_out(model.graph, model.graph_input(model.example)), _gradient_or_no_rule)


def graph_gradient(model: WorkingCopy) -> None:
    if not model.graph_has_own_gradient:
        raise NotApplicable(
            "This model has a backward pass of its own, which Guided Backprop and Deconvolution "
            "cannot follow. saliency, smoothgrad and integrated_gradients do."
        )


@explainer(
    "DeepLift",
    "gradient",
    "Shrikumar, Greenside and Kundaje 2017, arXiv:1704.02685",
    needs=(deeplift_rules,),
)
def deeplift(
    model: WorkingCopy, images: Tensor, target: Tensor, baseline: Baseline = "black"
) -> Tensor:
    """(x - x') * a gradient in which each nonlinearity's slope is its rise over run from x'."""
    graph = spelled_out(model.graph, model.graph_input(model.example))
    start = filler(model, images, baseline)
    reference: dict[fx.Node, Any] = {}  # every node's value on the baseline
    run(graph, model.graph_input(start), hook=reference.setdefault)
    table: dict[str, Any] = {"activation": _rescale, "maximum": _maximum}
    table |= {"product": _product, "quotient": _quotient}

    def rules(node: fx.Node) -> Rule | None:
        if kind(node) in table:
            return partial(table[kind(node)], reference)
        return _gradient_or_no_rule(node)

    return (images - start) * _backpropagate(model, graph, images, target, rules)


@explainer(
    "Guided Backprop",
    "gradient",
    "Springenberg et al. 2015, arXiv:1412.6806",
    needs=(graph_gradient,),
)
def guided_backprop(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The gradient, with its negative part dropped at every activation."""
    rules = _at_activations(lambda step, upstream: step.backward(upstream.relu()))
    return _modify_gradient(model, images, target, rules)


@explainer(
    "Deconvolution", "gradient", "Zeiler and Fergus 2014, arXiv:1311.2901", needs=(graph_gradient,)
)
def deconvolution(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """Like Guided Backprop, but heedless of whether each activation was on or off."""
    rules = _at_activations(lambda step, upstream: upstream.relu())
    return _modify_gradient(model, images, target, rules)


def _gradient_or_no_rule(node: fx.Node) -> Rule | None:
    return no_rule if kind(node) in ("unknown", "attention") else None


def _modify_gradient(model: WorkingCopy, images: Tensor, target: Tensor, rules: Rules) -> Tensor:
    graph_gradient(model)
    with jobs_precision(images):
        return _backpropagate(model, model.graph, images, target, rules)


def _backpropagate(
    model: WorkingCopy, graph: fx.Graph, images: Tensor, target: Tensor, rules: Rules
) -> Tensor:
    inputs = images.detach().requires_grad_()
    logits = run(graph, model.graph_input(inputs), rules)
    return derivative(select(logits, target), inputs)


def _at_activations(rule: Rule) -> Rules:
    def weighs(node: fx.Node) -> bool:
        users = consumers(node)
        return any(
            kind(n) == "product" or kind(n) in ("move", "scale") and weighs(n) for n in users
        )

    def rules(node: fx.Node) -> Rule | None:
        is_factor = role(node) == "inverse" or is_gate(node) and weighs(node)
        return rule if kind(node) == "activation" and not is_factor else None

    return rules


def _at_baseline(reference: dict[fx.Node, Any], step: Step) -> Step:
    """The same step, as it ran on the baseline."""
    inputs = {source: reference[source].detach().requires_grad_() for source in step.inputs}
    with torch.enable_grad():
        return Step(step.node, inputs, call(step.node, reference | inputs))


def _slope(rise: Tensor, x: Tensor, x0: Tensor, gradient: Tensor) -> Tensor:
    """rise / (x - x0), or the gradient where the run is lost in rounding."""
    measurable = (x - x0).abs() > 8 * torch.finfo(x.dtype).eps * x.abs() + 1e-20
    return torch.where(measurable, rise / (x - x0), gradient)


def _rescale(reference: dict[fx.Node, Any], step: Step, upstream: Tensor) -> Tensor:
    (source,) = step.inputs
    rise = upstream * (step.output - reference[step.node])
    return _slope(rise, step.x, reference[source], *step.backward(upstream))


def _maximum(reference: dict[fx.Node, Any], step: Step, upstream: Tensor) -> list[Tensor]:
    """A rise goes to the winner on the image, and a fall to the winner on the baseline."""
    before = _at_baseline(reference, step)
    change = step.output - before.output
    rises = step.backward(upstream * change.clamp(min=0))
    falls = before.backward(upstream * change.clamp(max=0))
    parts = (rises, falls, step.inputs.values(), before.inputs.values(), step.backward(upstream))
    return [_slope(up + down, *rest) for up, down, *rest in zip(*parts, strict=True)]


def _product(reference: dict[fx.Node, Any], step: Step, upstream: Tensor) -> list[Tensor]:
    """Each factor's slope is the other's mean over image and baseline."""
    if len(operands(step.node)) > 2:
        no_rule(step, upstream)
    before = _at_baseline(reference, step)
    slopes = zip(step.backward(upstream), before.backward(upstream), strict=True)
    return [(here + there) / 2 for here, there in slopes]


def _quotient(reference: dict[fx.Node, Any], step: Step, upstream: Tensor) -> list[Tensor]:
    """For y = a / b, the product rule on a = y b gives: change of y = (of a - y * of b) / b.

    Here y and b are means over image and baseline, so a divisor near zero on one does no harm.
    """
    divisor: Any = step.node.args[1]
    b = (step.inputs[divisor] + reference[divisor]) / 2
    y = (step.output + reference[step.node]) / 2
    slopes = {step.node.args[0]: upstream / b, divisor: -upstream * y / b}
    return [slopes[source].sum_to_size(x.shape) for source, x in step.inputs.items()]
