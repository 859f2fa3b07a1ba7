"""A layer's output when its positive and its negative weights count differently."""

from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from xaikit.graph import layers

_WEIGHTS: WeakKeyDictionary = WeakKeyDictionary()  # by layer, its last few reweighted weights


class Weighting(NamedTuple):
    """Factors for the positive and the negative weights."""

    positive: float
    negative: float

    def __call__(self, w: Tensor) -> Tensor:
        return w * torch.where(w > 0, self.positive, self.negative)


def reweighted_output(node: fx.Node, x: Tensor, weighting: Weighting, bias: bool = True) -> Tensor:
    layer: Any = node.meta["layer"]
    if layer not in _WEIGHTS:
        original = layer.weight
        _WEIGHTS[layer] = lru_cache(6)(lambda weighting: weighting(original))
    weight = _WEIGHTS[layer](weighting)
    if bias and isinstance(layer, layers.BorderConv2d):
        return layers.apply(layer, x, weight, None) + weighting(layer.bias_map(x))
    has_bias = bias and layer.bias is not None
    return layers.apply(layer, x, weight, weighting(layer.bias) if has_bias else None)
