"""ViT-tiny. The row against LXT needs `pip install --no-deps lxt==2.1`."""

import sys
from functools import partial
from importlib.util import find_spec
from types import MethodType, SimpleNamespace

import torch
from captum import attr
from torch import nn
from zennit.composites import NameMapComposite
from zennit.rules import Gamma

import xaikit as xk
from tests.benchmark.timing import Row
from xaikit.core.isolation import private_copy

BATCH = 8


def with_lxt(net):
    """LXT's rules and Zennit's gamma, set on this network alone: LXT would patch whole classes."""
    # Its table of language models does not import beside transformers 5.
    sys.modules["lxt.efficient.models"] = SimpleNamespace(get_default_map=None)
    from lxt.efficient import patches, rules, zennit_patches

    class ByGradient(Gamma):
        def copy(self):
            hook = super().copy()
            hook.forward = MethodType(zennit_patches.forward, hook)
            hook.backward = MethodType(zennit_patches.backward, hook)
            return hook

    gammas = [(["patch_embed.proj"], ByGradient(10))]
    for name, layer in net.named_modules():
        if isinstance(layer, nn.LayerNorm):
            layer.forward = partial(patches.layer_norm_forward, layer)
        elif isinstance(layer, nn.GELU):
            layer.forward = partial(rules.identity_rule_implicit, layer.forward)
        elif name.endswith(("q_norm", "k_norm")):
            layer.forward = rules.stop_gradient
        elif isinstance(layer, nn.Linear) and name != "head":
            gammas.append(([name], ByGradient(0.025)))
    return NameMapComposite(gammas)


def lxt_relevance(net, composite, x, target):
    with composite.context(net):
        logit = net(x.requires_grad_()).gather(1, target[:, None])
        (gradient,) = torch.autograd.grad((logit / logit.detach().abs()).sum(), x)
    return (x * gradient).detach()


def rows(files):
    model = xk.load_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    read = xk.explain(model, files, "center")
    samples, net = xk.Samples(read.images, read.target), private_copy(model.net)
    net.requires_grad_(False)

    def ours(name):
        return lambda n: xk.explain(model, samples[:n], name).attribution

    def in_batches(explain, count):
        inputs = model.normalize(read.images[:count]).split(BATCH)
        return torch.cat(list(map(explain, inputs, read.target[:count].split(BATCH))))

    def saliency(x, target):
        return attr.Saliency(net).attribute(x, target, abs=False) / model.std[:, None, None]

    yield Row("saliency", ours("saliency"), "Captum", partial(in_batches, saliency))
    if not find_spec("lxt"):
        yield Row("lrp_gamma", ours("lrp_gamma"))
        return
    theirs = partial(in_batches, partial(lxt_relevance, net, with_lxt(net)))
    yield Row("lrp_gamma", ours("lrp_gamma"), "LXT", theirs, target=2.5, tolerance=0.02)
