import random as python_random

import torch
from torch import nn

from tests.nets import gap, random, seeded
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
