"""Networks small enough for paper. The first three are from Sundararajan, Taly and Yan 2017.

Each has one output z, so explain it with `target=1`; class 0 stands for -z.
"""

import torch
from torch import nn

from xaikit.core.errors import XaikitError
from xaikit.graph.layers import linear


def saturating() -> nn.Sequential:
    """1 - ReLU(1 - x): it rises to 1, and then stays flat."""
    return nn.Sequential(dense([[-1]], [1]), nn.ReLU(), dense([[-1]], [1]))


def network_f() -> nn.Sequential:
    """ReLU(ReLU(x1) - 1 - ReLU(x2))."""
    first, second = dense([[1, 0], [0, 1]], [0, 0]), dense([[1, -1]], [-1])
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def network_g() -> nn.Sequential:
    """ReLU(ReLU(x1 - 1) - ReLU(x2)), which equals `network_f` on every input."""
    first, second = dense([[1, 0], [0, 1]], [-1, 0]), dense([[1, -1]], [0])
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def staircase(depth: int) -> nn.Sequential:
    """Cantor's staircase after `depth` rounds: 2**depth ramps that climb from (0, 0) to (1, 1).

    Each round flattens the middle third of every ramp. It is in float64, for the ramps are narrow.
    """
    if depth not in range(13):
        raise XaikitError(f"depth must be a whole number from 0 to 12, not {depth!r}.")
    feet = [0.0]
    for level in range(1, depth + 1):
        feet += [foot + 2 / 3**level for foot in feet]
    kinks = torch.tensor([[foot, foot + 1 / 3**depth] for foot in feet], dtype=torch.float64)
    slopes = kinks.new_tensor([1.5**depth, -(1.5**depth)]).repeat(1, len(feet))
    ramps = linear(torch.ones_like(slopes.T), -kinks.flatten())
    return nn.Sequential(ramps, nn.ReLU(), linear(slopes))


def dense(weight: list, bias: list) -> nn.Module:
    """An `nn.Linear` with these weights, a row per output."""
    return linear(torch.tensor(weight).float(), torch.tensor(bias).float())
