"""The layers that a graph is made of. They are never changed, only replaced."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xaikit.core.errors import XaikitError
from xaikit.graph.kernels import with_frozen_weights, with_right_gradient

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Marker(nn.Module):
    """Stands where a module of the original network ends, so that its name and hooks still work."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(sorted(filter(str.isdecimal, self._modules), key=int)[index])


class SizeCheck(nn.Module):
    """Refuses inputs of a shape at which a graph differs from the network that it came from.

    `holds_for(shape)` compares the two. It is not saved, so a loaded graph keeps to known shapes.
    """

    def __init__(self, holds_for: Callable | None, known: set[tuple]) -> None:
        super().__init__()
        self.holds_for, self.known = holds_for, known

    def forward(self, x: Tensor) -> Tensor:
        shape = tuple(x.shape[1:])
        if shape not in self.known and not (self.holds_for and self.holds_for(shape)):
            raise XaikitError(
                f"This model was canonized for another input size than {shape}. "
                "Canonize the original again, with example=inputs."
            )
        self.known.add(shape)
        return x

    def __deepcopy__(self, memo: dict) -> "SizeCheck":
        return SizeCheck(self.holds_for, self.known)

    def __reduce__(self) -> tuple:
        return SizeCheck, (None, self.known)


class ThresholdReLU(nn.Module):
    """A ReLU whose kink lies elsewhere for each channel: x, held between `low` and `high`."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    def forward(self, x: Tensor) -> Tensor:
        return torch.clamp(x, per_channel(self.low, x.ndim), per_channel(self.high, x.ndim))


class BorderConv2d(nn.Conv2d):
    """A zero-padded convolution whose bias differs at the border.

    `border` holds what each tap of the kernel adds where it falls inside the image.
    """

    border: Tensor

    def bias_map(self, x: Tensor) -> Tensor:
        inside = x.new_ones(1, 1, *x.shape[2:])
        return F.conv2d(inside, self.border, self.bias, self.stride, self.padding, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight, None) + self.bias_map(x)


def call_frozen(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, for a layer whose weights never change."""
    if type(layer) in (nn.Conv2d, nn.Linear):
        return apply(layer, x, layer.weight, layer.bias)
    if isinstance(layer, BATCH_NORMS):
        values = (layer.running_mean, layer.running_var, layer.weight, layer.bias)
        return with_right_gradient(F.batch_norm, x, *values, eps=layer.eps)
    return layer(x)


def apply(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What a dense or convolutional layer gives under weights that never change."""
    if isinstance(layer, nn.Linear):
        return with_frozen_weights(F.linear, x, weight, bias)
    if isinstance(layer, TRANSPOSED):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)  # type: ignore[dict-item]
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[weight.ndim - 3]
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return with_frozen_weights(convolve, x, weight, bias, *geometry)


def channels_last(x: Tensor) -> Tensor:
    """Images or a kernel in the memory order in which convolutions are fastest."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def per_channel(values: Tensor, ndim: int) -> Tensor:
    """Shape (C,) to broadcast along dimension 1 of a tensor with `ndim` dimensions."""
    return values.view(-1, *[1] * (ndim - 2))


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return _fill(layer, weight=weight, bias=bias)


def convolution(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    border: Tensor | None = None,
) -> nn.Module:
    kind: Any = CONVOLUTIONS[weight.ndim - 3] if border is None else BorderConv2d
    sizes = (weight.shape[1] * groups, len(weight), tuple(weight.shape[2:]))
    layer = kind(*sizes, stride, padding, dilation, groups, device="meta")
    if border is not None:
        layer.register_buffer("border", border)
    return _fill(layer, weight=channels_last(weight), bias=bias)


def transposed_convolution(weight: Tensor, bias: Tensor | None, **geometry: Any) -> nn.Module:
    sizes = (len(weight), weight.shape[1] * geometry["groups"], tuple(weight.shape[2:]))
    kind: Any = TRANSPOSED[weight.ndim - 3]
    return _fill(kind(*sizes, **geometry, device="meta"), weight=weight, bias=bias)


def batch_norm(
    ndim: int,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> nn.Module:
    layer = BATCH_NORMS[max(0, ndim - 3)](len(running_mean), eps, device="meta")
    layer.running_mean, layer.running_var = running_mean.detach(), running_var.detach()
    layer.num_batches_tracked = running_mean.new_zeros((), dtype=torch.long)
    weight = torch.ones_like(running_mean) if weight is None else weight
    return _fill(layer, weight=weight, bias=torch.zeros_like(weight) if bias is None else bias)


def with_weights(
    layer: Any, weight: Tensor, bias: Tensor | None, border: Tensor | None = None
) -> nn.Module:
    """A new linear or convolutional layer, the same as `layer` but for its weights."""
    weight = weight.to(layer.weight)
    bias, border = (None if values is None else values.to(weight) for values in (bias, border))
    if isinstance(layer, nn.Linear):
        return linear(weight, bias)
    shape = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return convolution(weight, bias, *shape, border)


def _fill(layer: nn.Module, **weights: Tensor | None) -> nn.Module:
    for name, value in weights.items():
        frozen = None if value is None else nn.Parameter(value.detach(), requires_grad=False)
        layer.register_parameter(name, frozen)
    return layer.eval()
