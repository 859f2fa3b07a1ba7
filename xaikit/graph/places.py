"""Where in which image each element of a tensor lies, followed through one operation.

A place is a complex number: column + row * i, both as shares of the image's side, with `APART`
added for each further image. An element without a place, such as padding, a class token or a
pooled feature, has 0. Along an axis on which they do not vary, places are stored only once.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from xaikit.graph.operations import ENTRIES, UNKNOWN, function_name
from xaikit.graph.walk import tensors_in

APART = 4
ROUNDING = 1e-4  # places that are nearer than this are the same

# Patterns for the names of torch's functions, by what they do to places. The first match counts.
KINDS = {
    "constant": r".*_like|new(_.*)?",
    "copy": r"to|type|type_as|float|double|half|bfloat16|cpu|cuda|contiguous|clone|detach|alias"
    r"|requires_grad|.*dropout.*|quantize_per_tensor|dequantize",
    "move": r"get|setitem|(view|reshape|expand)_as|move(dim|axis)|swap(axes|dims)|flip(lr|ud)|rot90"
    r"|gather|index_select|take_along_dim|unfold|tile|repeat_interleave|tensor_split|[hvd]stack",
    "window": r".*(conv|pool|upsample).*[123]d.*|interpolate",
    "reduce": r"mean|sum|a?max|a?min|logsumexp",
    "product": r"linear.*|r?matmul|b?mm|einsum",
    "attention": r".*attention.*|lstm|gru|rnn_.*",
    "norm": r".*_norm",
}


def place_kind(name: str) -> str:
    found = next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, name)), None)
    return found or ("move" if ENTRIES.get(name, UNKNOWN)[0] == "move" else "other")


def of_pixels(count: int, height: int, width: int) -> Tensor:
    """The places of images (N, C, H, W)."""
    rows, columns = ((torch.arange(n) + 0.5) / n for n in (height, width))
    return APART * torch.arange(count).view(-1, 1, 1, 1) + columns + 1j * rows[:, None]


def coordinates(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The image, the row and the column of each place."""
    image = ((places.real - 0.5) / APART).round()
    return image, places.imag, places.real - APART * image


@dataclass
class Call:
    """A call of one of torch's functions."""

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    known: dict[int, Tensor | None]  # the places of the arguments that depend on the image, by id

    @property
    def name(self) -> str:
        return function_name(self.function)

    def places(self, x: Any) -> Tensor | None:
        return self.known.get(id(x))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def again(self, replace: Callable[[Tensor], Tensor]) -> Any:
        """The same call on other tensors."""
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda x: replace(x) if isinstance(x, Tensor) else x
        )  # type: ignore[misc]
        result = self.function(*args, **kwargs)
        return args[0] if self.name == "setitem" else result


def follow(call: Call, kind: str, results: list[Tensor]) -> list[Tensor | None]:
    """The places of each of the call's results."""
    found: list[Any] = []
    if any(places is not None for places in call.known.values()):
        with suppress(RuntimeError):  # torch cannot do this to places, so they are unknown
            found = tensors_in(_RULES.get(kind, _elementwise)(call, results[0]))
    found = [_compact(p) if p.is_complex() and p.any() else None for p in found]
    return found + [None] * (len(results) - len(found))


def _moved(call: Call, result: Tensor) -> Any:
    """An operation that only moves elements moves their places in the same way."""
    x, *others = tensors_in((call.args, call.kwargs))
    if any(id(index) in call.known and not index.is_floating_point() for index in others):
        return None  # they go elsewhere in each image

    def marked(tensor: Tensor) -> Tensor:
        if (places := call.places(tensor)) is not None:
            places = places.expand(tensor.shape)
            return places.clone() if call.name == "setitem" else places
        is_index = not tensor.is_floating_point()
        return tensor.cpu() if is_index else torch.zeros(tensor.shape, dtype=torch.complex64)

    if re.fullmatch("view|(view|reshape)_as", call.name):
        return marked(x).reshape(result.shape) if x.numel() == result.numel() else None
    if call.name == "pad":
        return F.pad(marked(x), call.argument(1, "pad"))
    if ENTRIES.get(call.name, UNKNOWN)[1] == "concatenate":
        axis = call.argument(1, "dim", call.kwargs.get("axis", 0))
        parts = [(t, p) for t in (x, *others) if (p := call.places(t)) is not None]
        are_channels = all(t.shape[axis] > p.shape[axis] == 1 for t, p in parts)
        if are_channels and all(_agree(parts[0][1], p) for _, p in parts):
            return _mean(torch.stack(torch.broadcast_tensors(*(p for _, p in parts))), [0])[0]
    return call.again(marked)


def _windowed(call: Call, result: Tensor) -> Tensor | None:
    """A convolution, a pool or a resize spreads its cells evenly over the area that it reads."""
    x = call.argument(0, "input")
    if (before := call.places(x)) is None:
        return None
    digit = re.search(r"(\d)d", call.name)
    count = int(digit[1]) if digit else x.ndim - 2
    places, channels = before, x.ndim - count - 1
    if "conv" in call.name and before.shape[channels] > 1:  # each group of channels is joined
        groups = call.argument(6, "groups", 1)
        places = _mean(before.unflatten(channels, (groups, -1)), channels + 1).squeeze(channels + 1)
        places = places.repeat_interleave(result.shape[channels] // groups, channels)
    strides = np.broadcast_to(_stride(call), count)
    for axis in range(-count, 0):
        if places.shape[axis] > 1 and x.shape[axis] != result.shape[axis]:
            places = _resized(places, axis, result.shape[axis], strides[axis])
    remaining = _varying(places)
    is_pooled = remaining < _varying(before) if "adaptive" in call.name else not remaining
    return None if is_pooled else places


def _stride(call: Call) -> Any:
    if re.fullmatch(r"(avg|max)_pool\dd", call.name):
        return call.argument(2, "stride") or call.argument(1, "kernel_size")
    has_weights = isinstance(call.argument(1, "weight"), Tensor)  # in int8 they are packed
    is_convolution = re.fullmatch(r"conv\dd", call.name) and has_weights
    return call.argument(3, "stride", 1) if is_convolution else 1


def _resized(places: Tensor, axis: int, size: int, stride: int) -> Tensor:
    """Linear interpolation. Padding that only makes room for the kernel takes up no cells."""
    places = places.movedim(axis, -1)
    inside = places.reshape(-1, places.shape[-1]).any(0).nonzero()[:, 0]
    start, length = int(inside[0]), int(inside[-1] - inside[0]) + 1
    is_margin = size <= math.ceil(length / stride)
    offset, extent = (0, length) if is_margin else (-start, places.shape[-1])
    position = offset + (torch.arange(size) + 0.5) * extent / size - 0.5
    left = position.floor().clamp(0, max(0, length - 2)).long()
    a, b = places[..., start + left], places[..., start + (left + 1).clamp(max=length - 1)]
    return (a + (b - a) * (position - left)).where((a != 0) & (b != 0), 0).movedim(-1, axis)


def _reduced(call: Call, result: Tensor) -> Tensor | None:
    axes = call.argument(1, "dim", call.kwargs.get("axis"))
    if isinstance(axes, Tensor) or "other" in call.kwargs:  # the larger of two tensors
        return _elementwise(call, result)
    if (before := call.places(call.argument(0, "input"))) is None or axes is None:
        return None
    places = _mean(before, axes)
    places = places if places.ndim == result.ndim else places.squeeze(axes)
    return places if _varying(places) == _varying(before) else None


def _multiplied(call: Call, result: Tensor) -> Tensor | None:
    """A matrix product keeps the places of its first factor whose positions it does not sum over.
    With constant weights it may also join neighbours, as a patch embedding does."""
    factors = tensors_in((call.args, call.kwargs))
    if call.name == "einsum":
        equation = call.args[0]
    elif call.name.startswith("linear"):
        equation, factors = "...j,jk->...k", [factors[0], torch.ones(1, 1)]
    else:
        first, second = factors = factors[1::-1] if call.name == "rmatmul" else factors[:2]
        i, k = "i" * (first.ndim > 1), "k" * (second.ndim > 1)
        equation = f"...{i}j,...j{k}->...{i}{k}"

    def summed(values: Tensor, position: int) -> Tensor:
        ones = [values.new_ones([1] * factor.ndim) for factor in factors]
        return torch.einsum(equation, *ones[:position], values, *ones[position + 1 :])

    for position, factor in enumerate(factors):
        if (before := call.places(factor)) is not None:
            counts = summed((before != 0).float(), position)
            places = summed(before, position) / counts.clamp(min=1)
            if counts.max() == 1 or len(call.known) == 1 and _varying(places) == _varying(before):
                return places
    return None


def _of_first(call: Call, result: Tensor) -> Tensor | None:
    """A copy or a norm stays in place. So do the queries of attention, and a recurrent layer."""
    x = tensors_in((call.args, call.kwargs))[0]
    places = call.places(x)
    if places is None or x.shape[:-1] != result.shape[:-1]:
        return None
    return places if places.shape[-1] in (1, result.shape[-1]) else None


def _elementwise(call: Call, result: Tensor) -> Tensor | None:
    """Any other operation has its operands' places, if they agree and it leaves them there."""
    found = []
    for x in tensors_in((call.args, call.kwargs)):
        if (places := call.places(x)) is not None and _stays(call, x, result):
            found.append(places[(None,) * (result.ndim - x.ndim)])
    return found[0] if found and all(_agree(found[0], other) for other in found[1:]) else None


def _stays(call: Call, x: Tensor, result: Tensor) -> bool:
    """Whether torch declares the operation pointwise, or else NaNs in `x` come out where they
    went in. The Fourier transform spreads them everywhere, so it would pass that test.
    So might a script, which can hold anything: its NaNs must come out nowhere else."""
    operator = getattr(torch.ops.aten, call.name, None)
    overloads = [getattr(operator, name) for name in getattr(operator, "overloads", list)()]
    if any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return True
    if x.shape != result.shape or not x.is_floating_point() or "fft" in call.name:
        return x.is_quantized and x.shape == result.shape  # int8 has only sums and activations here
    marks = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device) < 0.1
    with torch.no_grad():
        again = call.again(lambda t: t.masked_fill(marks, torch.nan) if t is x else t.clone())
    found = tensors_in(again)[0].isnan()
    return torch.equal(found, marks) if call.name == "script" else bool(found[marks].all())


def _agree(a: Tensor, b: Tensor) -> bool:
    """Whether two branches lie alike. A mirrored one is, on average, half an image away."""
    return bool((a - b).abs()[(a != 0) & (b != 0)].mean() < 0.25)


def _mean(places: Tensor, axes: Any) -> Tensor:
    return places.sum(axes, keepdim=True) / (places != 0).sum(axes, keepdim=True).clamp(min=1)


def _varying(places: Tensor) -> int:
    """How many of the two coordinates differ from place to place."""
    _, *both = coordinates(places[places != 0])
    return sum(bool(len(values) and values.max() - values.min() > ROUNDING) for values in both)


def _compact(places: Tensor) -> Tensor:
    for axis, size in enumerate(places.shape):
        first = places.narrow(axis, 0, 1)
        if size > 1 and (places.stride(axis) == 0 or torch.equal(places, first.expand_as(places))):
            places = first
    return places.clone()


_RULES: dict[str, Callable] = {
    "copy": _of_first,
    "norm": _of_first,
    "attention": _of_first,
    "move": _moved,
    "window": _windowed,
    "reduce": _reduced,
    "product": _multiplied,
}
