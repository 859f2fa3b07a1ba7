import random as python_random

import pytest
import torch
from captum.attr import Saliency
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, random, seeded
from xaikit.graph.layers import apply


def test_random_convolutions_keep_their_output_and_gradient():
    for seed in range(200):
        rng = python_random.Random(seed)
        kernel, padding = ((rng.randint(*ends), rng.randint(*ends)) for ends in ((1, 7), (0, 3)))
        shape = (rng.choice([1, 3, 8]), 5, kernel, rng.choice([1, 2, 2, (1, 2), 3]), padding)
        layer = seeded(lambda shape=shape, seed=seed: nn.Conv2d(*shape, bias=seed % 2), seed)
        layer.requires_grad_(False)
        for batch in (1, 3):  # the weights are packed for the first
            x = random(batch, shape[0], rng.randint(7, 12), rng.randint(7, 12)).requires_grad_()
            ours, expected = apply(layer, x, layer.weight, layer.bias), layer(x)
            upstream = random(*expected.shape) - 0.5
            gradients = (torch.autograd.grad(y, x, upstream)[0] for y in (ours, expected))
            assert gap(ours, expected) < 1e-5 and gap(*gradients) < 1e-5, shape


@pytest.mark.parametrize("shape", [(2, 17, 6), (1, 4, 5, 6), (3, 16, 1), (2, 3, 6), (4, 6)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_dense_layers_on_tokens_keep_their_output_and_gradient(shape, has_bias):
    layer = seeded(lambda: nn.Linear(shape[-1], 7, has_bias)).requires_grad_(False)
    for x in (random(*shape), random(*shape[::-1]).permute(*range(len(shape))[::-1])):
        x.requires_grad_()
        ours, expected = apply(layer, x, layer.weight, layer.bias).relu_(), layer(x).relu()
        upstream = random(*expected.shape) - 0.5
        gradients = (torch.autograd.grad(y, x, upstream)[0] for y in (ours, expected))
        assert gap(ours, expected) < 1e-5 and gap(*gradients) < 1e-5


@pytest.mark.parametrize("name", ["saliency", "guided_backprop", Saliency])
@pytest.mark.parametrize(
    "flow",
    [
        lambda s, x: s.head(s.norm(x.contiguous()).flatten(2).transpose(1, 2)).mean(1),
        lambda s, x: s.norm(s.head(x.flatten(2).mT).mT.reshape(-1, 3, 4, 4))[:, :, 0].sum(2),
        lambda s, x: s.head(s.norm(x.view(len(x), -1).view(x.shape)).flatten(2).mT).sum(1),
    ],
)
def test_one_images_gradient_through_batch_norm_agrees_with_finite_differences(flow, name):
    net = seeded(lambda: Net(flow, norm=nn.BatchNorm2d(3), head=nn.Linear(3, 3))).double()
    image = random(1, 3, 4, 4).double()
    steps = torch.eye(48).view(48, 3, 4, 4)  # the network is linear, so any step is exact
    expected = (net(image + steps) - net(image))[:, 2].view(image.shape)
    found = xk.explain(net, image, name, target=2).attribution
    assert gap(found, expected.abs() if name is Saliency else expected) < 1e-9
