"""Where the kit steps in for torch's CPU kernels: faster convolutions, and a right BatchNorm.

torch rearranges a layer's weights for oneDNN on every call, which for a few images takes up to
a third of the time. Here that is done once for each weight, which therefore must never change.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_ONEDNN = torch.ops.mkldnn  # the operators that torch.compile uses for the same purpose
_AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(_ONEDNN, "_convolution_pointwise")
_PACKED = WeakTensorKeyDictionary()


def with_frozen_weights(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, in which only the first argument needs a gradient."""
    if function is not torch.conv2d or len(args) != 7 or not _AVAILABLE:
        return function(*args, **kwargs)
    x, weight, bias, stride, padding, dilation, groups = args
    suits = x.is_cpu and x.dtype == torch.float32 and x.ndim == 4
    frozen = not (weight.requires_grad or bias is not None and bias.requires_grad)
    plain = groups == 1 and dilation == (1, 1) and isinstance(padding, tuple)
    # Packed, one input channel under unequal strides can give wrong outputs.
    exact = x.shape[1] > 1 and isinstance(stride, tuple) and len(set(stride)) == 1
    if suits and frozen and plain and exact and not torch.is_autocast_enabled("cpu"):
        return _Convolution.apply(x, weight, bias, stride, padding)
    return function(*args)


def with_right_gradient(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """torch 2.14 gets BatchNorm's gradient wrong for a single image whose batch stride is unusual,
    as it is after a transposition. So that stride, which addresses nothing, is set anew."""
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
    (height, width), (top, left) = weight.shape[2:], padding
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


def _mirrored(weight: Tensor) -> Tensor:
    return weight.flip(2, 3).transpose(0, 1)


def _by_blocks(weight: Tensor) -> Tensor:
    even = F.pad(weight, (0, weight.shape[3] % 2, 0, weight.shape[2] % 2))
    return _mirrored(F.pixel_unshuffle(even, 2))


def _packed(x: Tensor, weight: Tensor, form: Any, bias: Any, stride: Any, padding: Any) -> Tensor:
    x, geometry = x.contiguous(memory_format=torch.channels_last), (padding, stride, (1, 1), 1)
    forms = _PACKED.setdefault(weight, {})
    if form.__name__ not in forms:
        kernel = form(weight).contiguous(memory_format=torch.channels_last)
        forms[form.__name__] = _ONEDNN._reorder_convolution_weight(kernel, *geometry, x.shape)
    return _ONEDNN._convolution_pointwise(x, forms[form.__name__], bias, *geometry, "none", [], "")
