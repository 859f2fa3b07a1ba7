"""Other libraries, set up to compute what the kit computes. Tests and the benchmark share them."""

import torch
import torch.nn.functional as F
from zennit import composites
from zennit.attribution import Gradient
from zennit.canonizers import CompositeCanonizer
from zennit.rules import Epsilon, Gamma
from zennit.torchvision import ResNetBasicBlockCanonizer, ResNetCanonizer
from zennit.types import BatchNorm, Convolution, Linear

BASE = composites.layer_map_base


def zennit_composite(name, canonized=False):
    """Residual sums are shared in proportion, whether or not BatchNorm is folded."""
    canonizers = [
        ResNetCanonizer() if canonized else CompositeCanonizer([ResNetBasicBlockCanonizer()])
    ]
    ready = {
        "excitation_backprop": composites.ExcitationBackprop,
        "lrp_epsilon_plus": composites.EpsilonPlus,
        "lrp_alpha2_beta1": composites.EpsilonAlpha2Beta1,
    }
    if name in ready:
        return ready[name](canonizers=canonizers)
    convolution = Gamma(0.25) if name == "lrp_gamma" else Epsilon()
    layers = [*BASE(), (Convolution, convolution), (Linear, Epsilon())]
    if name == "lrp_epsilon" and not canonized:  # a merged BatchNorm stays, as the identity
        layers.insert(0, (BatchNorm, Epsilon()))
    return composites.LayerMapComposite(layers, canonizers=canonizers)


def zennit_relevance(net, inputs, target, name, canonized=False, batch=4):
    with Gradient(net, zennit_composite(name, canonized)) as attributor:
        parts = [
            attributor(x.detach(), lambda y, t=t: F.one_hot(t, y.shape[1]).to(y))[1]
            for x, t in zip(inputs.split(batch), target.split(batch), strict=True)
        ]
    return torch.cat(parts).detach()
