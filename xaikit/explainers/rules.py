"""The rules of layer-wise relevance propagation.

Input j of a layer has the value x_j, and adds x_j * w_jk to output k, whose relevance is R_k.
Each rule says how R_k is shared among the inputs. Montavon et al. 2019, "Layer-wise relevance
propagation: an overview".
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from xaikit.graph.operations import is_in_body, kind, never_negative, operands, role, sources
from xaikit.graph.walk import Rule, Rules, Step, no_rule, pass_rule, tensors_in
from xaikit.graph.weighting import Weighting, reweighted_output

EPSILON = 1e-6
W_ABSOLUTE = Weighting(positive=1, negative=-1)
W_PLUS, W_MINUS = Weighting(positive=1, negative=0), Weighting(positive=0, negative=1)


def stable(z: Tensor, epsilon: float = EPSILON) -> Tensor:
    """A denominator moved away from zero by epsilon. Zero itself counts as positive."""
    signs = z.detach() + 0.0  # turns -0.0 into 0.0
    return torch.copysign(z.new_full((), epsilon), signs, out=signs).add_(z)


def epsilon_rule(step: Step, relevance: Tensor, epsilon: float = EPSILON) -> list[Tensor]:
    """R_j = sum_k x_j w_jk / (z_k + epsilon) R_k. Sums and averages use it too."""
    slopes = step.backward(relevance / stable(step.output, epsilon))
    return [x * slope for x, slope in zip(step.inputs.values(), slopes, strict=True)]


def z_plus_rule(step: Step, relevance: Tensor) -> Tensor:
    """R_j = sum_k (x_j w_jk)+ / sum_i (x_i w_ik)+ R_k: only what excites an output counts.

    A product is positive where both factors are, or neither: (x w)+ = x+ w+ + x- w-.
    """
    return Products(step.node, step.x, on_x_plus=W_PLUS, on_x_minus=W_MINUS).shares(relevance)


def z_plus_head_rule(step: Step, slope: Tensor, share: float) -> Tensor:
    """The z+ rule for a last layer, where `slope` is the logit's gradient g by its outputs.

    R_j is in proportion to sum_k (x_j w_jk g_k)+, which is what raises the logit.
    """
    positive, negative = excitation_and_inhibition(step.node, step.x)
    excites = slope.clamp(min=0) * positive.output.detach()
    inhibits = slope.clamp(max=0) * negative.output.detach()
    total = (excites + inhibits).sum(tuple(range(1, slope.ndim)), keepdim=True)
    scale = share / total.where(total > 0, 1)
    return positive.shares(scale * excites) + negative.shares(scale * inhibits)


def alpha2_beta1_rule(step: Step, relevance: Tensor) -> Tensor:
    """Twice the shares of what excites an output, less once the shares of what inhibits it."""
    excites, inhibits = step.parts or excitation_and_inhibition(step.node, step.x)
    return excites.shares(2 * relevance).sub_(inhibits.shares(relevance))


def excitation_and_inhibition(node: fx.Node, x: Tensor) -> tuple["Products", "Products"]:
    return Products(node, x, W_PLUS, W_MINUS), Products(node, x, W_MINUS, W_PLUS)


# The two add up to the layer's output, so the way forward computes them in its place.
alpha2_beta1_rule.parts = excitation_and_inhibition  # type: ignore[attr-defined]


@torch.enable_grad()
def gamma_rule(step: Step, relevance: Tensor, gamma: float) -> Tensor:
    """Contributions that have the sign of their output weigh 1 + gamma, and the others 1.

    Over 1 + gamma / 2, that makes each x w + k sign(z) |x w|, where k = gamma / (2 + gamma). With
    m = sum_j |x_j w_jk|, they add up to sign(z) (|z| + k m).
    """
    x, z, k = step.x.detach(), step.output.detach(), gamma / (2 + gamma)
    size = x.abs().requires_grad_()
    m = reweighted_output(step.node, size, W_ABSOLUTE)
    total = z.abs().add_(m.detach(), alpha=k).add_(EPSILON / (1 + gamma / 2))
    signs = z.sign()
    ratio = (signs * relevance).div_(total)
    (slope,) = step.backward(ratio)
    (absolute_slope,) = torch.autograd.grad(m, size, signs.mul_(ratio))
    return (x * slope).addcmul_(size.detach(), absolute_slope, value=k)


class Products:
    """A layer's products x_j w_jk of one sign, and `output`, their sum z_k for each k.

    The bias counts as the weight of an input that is 1.
    """

    @torch.enable_grad()
    def __init__(
        self, node: fx.Node, x: Tensor, on_x_plus: Weighting, on_x_minus: Weighting
    ) -> None:
        self.epsilon = EPSILON if on_x_plus == W_PLUS else -EPSILON
        x = x.detach()
        # After a ReLU there is no negative part, which saves half the work.
        parts = [x] if never_negative(sources(node)[0]) else [x.clamp(min=0), x.clamp(max=0)]
        self.inputs = [part.requires_grad_() for part in parts]
        self.output = reweighted_output(node, parts[0], on_x_plus)
        for x_minus in parts[1:]:
            self.output = self.output + reweighted_output(node, x_minus, on_x_minus, bias=False)

    def shares(self, relevance: Tensor) -> Tensor:
        """R_j = x_j sum_k w_jk R_k / z_k. The sum over k is a backward pass."""
        z = self.output.detach() + self.epsilon
        slopes = torch.autograd.grad(self.output, self.inputs, torch.div(relevance, z, out=z))
        terms = [slope.mul_(x.detach()) for x, slope in zip(self.inputs, slopes, strict=True)]
        return reduce(torch.add, terms)


def where_positive(rule: Any, step: Step, relevance: Tensor) -> Tensor:
    """The rule at the outputs that are positive and speak for the class, and epsilon elsewhere."""
    is_positive = (step.output > 0) & (relevance > 0)
    (rest,) = epsilon_rule(step, relevance * ~is_positive)
    (shared,) = tensors_in(rule(step, relevance * is_positive))
    return shared + rest


def signed_pass_rule(step: Step, relevance: Tensor) -> Tensor:
    """Relevance goes on, but turned round where input times slope and output differ in sign.

    A negative input lowers a sigmoid, although the sigmoid's output is positive.
    """
    (slope,) = step.backward(torch.ones_like(relevance))
    return relevance.where(step.x * slope * step.output >= 0, -relevance)


def product_rule(step: Step, relevance: Tensor) -> list[Tensor]:
    """Each factor of a product of signals gets an equal part."""
    shares = epsilon_rule(step, relevance, EPSILON**2)  # a product is as small as both factors
    return [share / len(operands(step.node)) for share in shares]


def composite(body: Rules, head: Rule, elementwise: Rule | None = pass_rule) -> Rules:
    """Assign a rule to each operation of a linearized graph.

    `elementwise` is the rule for activations and for unfolded BatchNorm; None is their gradient.
    Reshaping and max pooling need no rule: their gradient routes relevance to where it came from.
    Nor does a ThresholdReLU: where it gives its constant, that keeps the relevance, as a bias does.
    """
    table: dict[str, Rule | None] = {
        "dense": head,
        "activation": elementwise,
        "batch_norm": elementwise,
        "sum": epsilon_rule,
        "average": epsilon_rule,
        "shift": epsilon_rule,
        "scale": pass_rule,
        "product": product_rule,
        "linear": epsilon_rule,
        "attention": epsilon_rule,
        "maximum": None,
        "move": None,
    }

    def rules(node: fx.Node) -> Rule | None:
        if is_in_body(node):
            return body(node)
        if role(node) == "threshold":
            return None
        return pass_rule if _is_normalisation(node) else table.get(kind(node), no_rule)

    return rules


def _is_normalisation(node: fx.Node) -> bool:
    """Whether the node is part of an (image - mean) / std written into the network itself."""
    if kind(node) != "shift":
        return False
    while kind(node) in ("shift", "scale", "move", "average"):
        node = sources(node)[0]
    return node.op == "placeholder" and len(node.meta["shape"]) == 4
