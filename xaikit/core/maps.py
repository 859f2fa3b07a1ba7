"""From attribution to relevance to heatmap, and from relevance to an order of removal."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import NotApplicable, XaikitError, unknown
from xaikit.core.randomness import random_map

Sign = Literal["absolute", "positive"]


def to_relevance(attribution: Tensor) -> Tensor:
    """The attribution summed over channels: (N, H, W), signed. Vectors stay as they are."""
    return attribution.sum(1) if attribution.ndim == 4 else attribution


def to_heatmap(attribution: Tensor, sign: Sign = "absolute") -> Tensor:
    """The relevance's magnitude, or its positive part, over its maximum: (N, H, W) in [0, 1]."""
    if sign not in ("absolute", "positive"):
        raise XaikitError(unknown("sign", sign, ["absolute", "positive"]))
    relevance = to_relevance(attribution)
    strength = relevance.abs() if sign == "absolute" else relevance.clamp(min=0)
    peak = strength.amax(tuple(range(1, strength.ndim)), keepdim=True)
    return strength / peak.where(peak > 0, 1)


def ranking(values: Tensor, images: Tensor, seed: int) -> Tensor:
    """Each entry's place in its image, from 0 for the largest. Ties fall in a random order."""
    rows = values.detach().flatten(1)
    # It is the order of the `random` control, so that and the blank sheet share their passes.
    shuffle = _order(-random_map(images, rows.shape[1:], seed).to(rows.device))
    order = shuffle.gather(1, _order(-rows.gather(1, shuffle)))
    places = torch.arange(rows.shape[1], dtype=torch.int32, device=rows.device).expand_as(rows)
    return torch.empty_like(places).scatter_(1, order, places).view(values.shape)


def mean_ranks(values: Tensor) -> Tensor:
    """Each entry's place in its row (N, K), from 0 for the least. Ties share their mean place."""
    order = _order(values)
    places = torch.arange(values.shape[1]).to(values).expand_as(values)
    tie = F.pad(values.gather(1, order).diff().ne(0).cumsum(1), (1, 0))  # equal for equal values
    first = places.scatter_reduce(1, tie, places, "amin", include_self=False)
    last = places.scatter_reduce(1, tie, places, "amax", include_self=False)
    return torch.empty_like(values).scatter_(1, order, ((first + last) / 2).gather(1, tie))


def _order(rows: Tensor) -> Tensor:
    """The indices that sort each row upwards. Equal entries keep their order, on any machine.

    A float's bits, read as an integer, grow with its magnitude. A CPU sorts one row of integers
    ten times as fast as floats.
    """
    rows = rows if rows.dtype == torch.float64 else rows.float()
    integer = torch.int64 if rows.dtype == torch.float64 else torch.int32
    keys = rows.abs().view(integer) * rows.sign().to(integer)
    return torch.stack([row.argsort(stable=True) for row in keys])


def ascending(rows: Tensor) -> Tensor:
    """Each row's values from the least. On a CPU, NumPy sorts far faster than torch."""
    return torch.from_numpy(np.sort(rows.detach().numpy())) if rows.is_cpu else rows.sort().values


def choose(mask: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """`torch.where(mask, inside, outside)` for finite values, in a fifth of a CPU's time."""
    return outside.lerp(inside, mask.to(inside.dtype))


def upsample(maps: Tensor, images: Tensor) -> Tensor:
    """Maps (N, K, h, w) at the images' size, by bilinear interpolation."""
    return F.interpolate(maps, image_size(images), mode="bilinear")


def is_grid_over(grid: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether a map of this height and width can be a grid over an image of this size.

    A table of tokens by channels, such as 197 x 192 for 224 x 224, cannot.
    """
    (h, w), (height, width) = grid, size
    if min(h, w) < 1:
        return False
    is_scaled = round(h * width / height) == w
    is_square = h == w <= max(size)
    is_tiled = min(h, w) > 1 and height % h == width % w == 0
    # A layer with one stride for both axes leaves the same margin on both, give or take a step.
    strides = range(1, min(height // max(h - 1, 1), width // max(w - 1, 1)) + 1)
    is_strided = any(abs((height - h * s) - (width - w * s)) < s for s in strides)
    return is_scaled or is_square or is_tiled or is_strided and min(h, w) > 1


def image_size(images: Tensor) -> tuple[int, int]:
    if images.ndim != 4:
        raise NotApplicable("This method needs images (N, C, H, W), not vectors.")
    return images.shape[2], images.shape[3]


def correlation(a: Tensor, b: Tensor) -> Tensor:
    """Pearson's correlation of each row of `a` with that of `b`; NaN if either is constant."""
    a, b = a.flatten(1), b.flatten(1)
    varies = (a.amax(1) > a.amin(1)) & (b.amax(1) > b.amin(1))
    a, b = (F.normalize(x - x.mean(1, keepdim=True), eps=1e-30) for x in (a, b))
    return (a * b).sum(1).clamp(-1, 1).where(varies, torch.nan)
