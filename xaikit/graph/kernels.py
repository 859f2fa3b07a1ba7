"""Where the kit steps in for torch's kernels: faster layers, and right gradients.

torch rearranges a layer's weights for oneDNN on every call, which for a few images takes up to
a third of the time. Here that is done once for each weight, which therefore must never change.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from xaikit.graph.operations import function_name

_ONEDNN = torch.ops.mkldnn  # the operators that torch.compile uses for the same purpose
_AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(_ONEDNN, "_convolution_pointwise")
_PACKED = WeakTensorKeyDictionary()
FEWEST_TOKENS = 16  # in an image, for a dense layer to be run as a convolution
_AVERAGE_POOLS = ("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d")


def with_frozen_weights(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, in which only the first argument needs a gradient."""
    if function is F.linear and len(args) == 3 and _suits(*args):
        x, weight, bias = args
        if weight.ndim == 2 and x.shape[1:-1].numel() >= FEWEST_TOKENS:
            # For each token, a dense layer is a 1 x 1 convolution.
            column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
            result = _Convolution.apply(column, weight, bias, (1, 1), (0, 0))
            return result.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    if function is torch.conv2d and len(args) == 7 and _suits(*args[:3]):
        x, weight, bias, stride, padding, dilation, groups = args
        plain = x.ndim == 4 and groups == 1 and dilation == (1, 1) and isinstance(padding, tuple)
        # Packed, one input channel under unequal strides can give wrong outputs.
        exact = x.shape[1] > 1 and isinstance(stride, tuple) and len(set(stride)) == 1
        if plain and exact:
            return _Convolution.apply(x, weight, bias, stride, padding)
    return function(*args, **kwargs)


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_frozen = not (weight.requires_grad or bias is not None and bias.requires_grad)
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _AVAILABLE and x.is_cpu and is_float32 and is_frozen


def with_right_gradient(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """torch 2.14 gets BatchNorm's gradient wrong for a single image whose batch stride is unusual,
    as it is after a transposition. So that stride, which addresses nothing, is set anew.

    On a GPU, an average pool's gradient can be wrong for a channels-last input (pytorch/pytorch
    188344 for CUDA, 189233 for MPS). So there it gets a contiguous one.
    """
    if function_name(function) in _AVERAGE_POOLS and args and not args[0].is_cpu:
        return function(args[0].clone(memory_format=torch.contiguous_format), *args[1:], **kwargs)
    if function is not F.batch_norm or len(args[0]) > 1:
        return function(*args, **kwargs)

    def restride(x: Tensor) -> Tensor:
        is_usual = x is None or x.stride(0) == x.numel()
        return x if is_usual else x.as_strided(x.shape, (x.numel(), *x.stride()[1:]))

    result = function(restride(args[0]), *args[1:], **kwargs)
    if result.requires_grad:
        result.register_hook(restride)
    return result


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any
    ) -> Tensor:
        ctx.layer = x.shape, weight, stride, padding
        return _packed(x, weight, lambda w: w, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:  # type: ignore[override]
        return _transposed(upstream, *ctx.layer), None, None, None, None


def _transposed(upstream: Tensor, shape: Any, weight: Tensor, stride: Any, padding: Any) -> Tensor:
    """The gradient by the input: where it pays, as a convolution with the mirrored kernel."""
    (height, width), (top, left) = _kernel(weight).shape[2:], padding
    if stride == (1, 1) and top < height and left < width:
        return _packed(
            upstream, weight, _mirrored, None, stride, (height - 1 - top, width - 1 - left)
        )
    if stride == (2, 2) and shape[1] <= 4:
        # Three channels fill few vector lanes. Each 2 x 2 block of pixels gives twelve.
        full = ((height - 1) // 2, (width - 1) // 2)
        pixels = F.pixel_shuffle(_packed(upstream, weight, _by_blocks, None, (1, 1), full), 2)
        right, bottom = shape[3] + left - pixels.shape[3], shape[2] + top - pixels.shape[2]
        return F.pad(pixels, (-left, right, -top, bottom))
    x = torch.empty(shape, memory_format=torch.channels_last)  # only its layout counts
    geometry = (stride, padding, (1, 1), False, (0, 0), 1)
    only_input = (True, False, False)
    return torch.ops.aten.convolution_backward(upstream, x, weight, None, *geometry, only_input)[0]


def _kernel(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 4 else weight[:, :, None, None]


def _mirrored(weight: Tensor) -> Tensor:
    return weight.flip(2, 3).transpose(0, 1)


def _by_blocks(weight: Tensor) -> Tensor:
    even = F.pad(weight, (0, weight.shape[3] % 2, 0, weight.shape[2] % 2))
    return _mirrored(F.pixel_unshuffle(even, 2))


def _packed(x: Tensor, weight: Tensor, form: Any, bias: Any, stride: Any, padding: Any) -> Tensor:
    x, geometry = x.contiguous(memory_format=torch.channels_last), (padding, stride, (1, 1), 1)
    forms = _PACKED.setdefault(weight, {})
    if form.__name__ not in forms:
        kernel = form(_kernel(weight)).contiguous(memory_format=torch.channels_last)
        forms[form.__name__] = _ONEDNN._reorder_convolution_weight(kernel, *geometry, x.shape)
    return _ONEDNN._convolution_pointwise(x, forms[form.__name__], bias, *geometry, "none", [], "")
