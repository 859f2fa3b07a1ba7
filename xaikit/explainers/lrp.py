"""Explainers that pass a relevance of 1 from the target back to the pixels, layer by layer."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from torch import Tensor

from xaikit.core.errors import XaikitError
from xaikit.core.methods import Range, explainer
from xaikit.explainers.rules import (
    alpha2_beta1_rule,
    composite,
    epsilon_rule,
    gamma_rule,
    z_plus_rule,
)
from xaikit.graph.operations import kind
from xaikit.graph.walk import Rules, run
from xaikit.model.working import WorkingCopy, derivative, select

BACH = "Bach et al. 2015, PLoS ONE 10(7): e0130140"
rule_based = partial(explainer, family="rule-based", propagates=True)


@rule_based("Excitation Backprop", citation="Zhang et al. 2016, arXiv:1608.00507")
def excitation_backprop(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The z+ rule in every layer. Activations and BatchNorm are crossed by their gradient."""
    rules = composite(lambda node: z_plus_rule, dense=z_plus_rule, elementwise=None)
    return propagate(model, images, target, rules)


@rule_based("LRP ε", citation=BACH)
def lrp_epsilon(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    epsilon: Annotated[float, Range(1e-12, 1, limit=1e6)] = 1e-6,
) -> Tensor:
    """The epsilon rule in every layer, BatchNorm included."""
    rule = partial(epsilon_rule, epsilon=epsilon)
    rules = composite(lambda node: rule, dense=rule)
    # Relevance that passed a BatchNorm unchanged would meet sums near zero, and overflow.
    return propagate(
        model, images, target, lambda node: rule if kind(node) == "batch_norm" else rules(node)
    )


@rule_based("LRP ε-plus", citation="Kohlbrenner et al. 2020, arXiv:1910.09840")
def lrp_epsilon_plus(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The z+ rule in convolutions, and the epsilon rule in dense layers."""
    rules = composite(lambda node: z_plus_rule, dense=epsilon_rule)
    return propagate(model, images, target, rules)


@rule_based("LRP α2β1", citation=BACH)
def lrp_alpha2_beta1(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The alpha-beta rule (2 and 1) in convolutions, and the epsilon rule in dense layers."""
    rules = composite(lambda node: alpha2_beta1_rule, dense=epsilon_rule)
    return propagate(model, images, target, rules)


@rule_based("LRP γ", citation="Montavon et al. 2019, doi:10.1007/978-3-030-28954-6_10")
def lrp_gamma(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    gamma: Annotated[float | Sequence[float], Range(0, 2, limit=1e6)] = 0.25,
) -> Tensor:
    """The gamma rule in convolutions, and the epsilon rule in dense layers.

    Several gammas cut the convolutions into as many equal groups, from the input to the output.
    """
    gammas = list(gamma) if isinstance(gamma, Sequence) else [gamma]
    if not gammas:
        raise XaikitError("gamma needs at least one value.")
    layers = [node for node in model.graph.nodes if kind(node) == "convolution"]
    by_depth = {
        node: partial(gamma_rule, gamma=float(gammas[depth * len(gammas) // len(layers)]))
        for depth, node in enumerate(layers)
    }
    return propagate(model, images, target, composite(by_depth.get, dense=epsilon_rule))


def propagate(model: WorkingCopy, images: Tensor, target: Tensor, rules: Rules) -> Tensor:
    """The relevance of the input. It passes through the model's normalisation unchanged."""
    inputs = model.graph_input(images).detach().requires_grad_()
    return derivative(select(run(model.graph, inputs, rules), target), inputs)
