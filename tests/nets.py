"""Small networks, and ways to compare results."""

import torch
from torch import nn

from xaikit.core.randomness import digest, global_seed


def seeded(make, seed=0):
    """`make()` in eval mode, with seeded weights and BatchNorm far from the identity."""
    with global_seed(seed):
        net = make()
        for norm in net.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.track_running_stats:
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 1.5)
                if norm.affine:
                    norm.bias.data.normal_(0, 0.3)
                    norm.weight.data.uniform_(0.5, 1.3)
                    norm.weight.data[::3] *= -1
                    norm.weight.data[1] = 0
    return net.eval()


def random(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def gap(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    actual, expected = (torch.as_tensor(x).detach().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).abs().max() / expected.abs().max())


def weights_digest(net):
    return digest(*net.parameters(), *net.buffers())


class Net(nn.Module):
    """Named layers, and `flow(self, x)` as the forward pass."""

    def __init__(self, flow, **layers):
        super().__init__()
        self.flow = flow
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.flow(self, x)


def plain(activation=nn.ReLU, channels=3, classes=3, bias=True):
    """A CNN in which every operation is a module of its own."""
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(channels, 6, 3, padding=1, bias=bias),
            activation(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 8, 3, padding=1, bias=bias),
            activation(),
            nn.MaxPool2d(2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, classes, bias=bias),
        )
    )


def smooth(width, classes):
    """It has no kinks that rounding could flip."""

    def build():
        first = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.GELU()]
        second = [nn.Conv2d(width, width, 3), nn.GELU()]
        head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, classes)]
        return nn.Sequential(*first, *second, *head)

    return seeded(build)


def attentive(classes=3):
    """One attention layer over patches of four pixels, for images of any size."""

    def flow(self, x):
        tokens = self.patches(x).flatten(2).mT
        tokens = tokens + self.attention(tokens, tokens, 4 * tokens)[0]
        return self.head(tokens.relu().mean(1))

    def build():
        attention = nn.MultiheadAttention(8, 2, batch_first=True)
        return Net(
            flow, patches=nn.Conv2d(3, 8, 4, 4), attention=attention, head=nn.Linear(8, classes)
        )

    return seeded(build)


def suited(name, net, classes=3):
    """The network, or one with attention if the explainer needs that."""
    return attentive(classes) if "attention" in name else net


def linear(weights, bias=0.0):
    """Logits (w . x + bias, 0), for images shaped like `weights`."""
    weights = torch.as_tensor(weights).float()
    layer = seeded(lambda: nn.Linear(weights.numel(), 2))
    layer.weight.data = torch.stack([weights.flatten(), 0 * weights.flatten()])
    layer.bias.data = torch.tensor([bias, 0.0])
    return nn.Sequential(nn.Flatten(), layer)
