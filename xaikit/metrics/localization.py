"""Does the heatmap lie on the object? These take heatmaps and masks of shape (..., H, W).

L is the heatmap, B the mask, and R the region where L exceeds the threshold.
"""

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from xaikit.core.maps import ascending
from xaikit.core.methods import Range, Share, metric

ARRAS = "Arras, Osman and Samek 2022, arXiv:2003.07258"


@metric("Pixel energy", "higher", "localization", "Wang et al. 2020, arXiv:1910.01279")
def pixel_energy(heatmap: Tensor, mask: Tensor) -> Tensor:
    """The sum of L inside B, over the sum of L. Also called relevance mass accuracy."""
    return _defined(total(heatmap * mask) / total(heatmap), heatmap, mask)


@metric("IoU", "higher", "localization", "Zhou et al. 2016, arXiv:1512.04150")
def iou(heatmap: Tensor, mask: Tensor, threshold: Share = 0.5) -> Tensor:
    """Intersection over union: the area of R and B, over the area of R or B."""
    region, mask = heatmap > threshold, mask.bool()
    return _defined(total(region & mask) / total(region | mask), heatmap, mask)


@metric("IoB", "higher", "localization", perfect={"uniform": "it covers every mask"})
def iob(heatmap: Tensor, mask: Tensor, threshold: Share = 0.5) -> Tensor:
    """Intersection over box: the area of R and B, over the area of B. It is R's recall."""
    region, mask = heatmap > threshold, mask.bool()
    return _defined(total(region & mask) / total(mask), heatmap, mask)


@metric("IoR", "higher", "localization")
def ior(heatmap: Tensor, mask: Tensor, threshold: Share = 0.5) -> Tensor:
    """Intersection over region: the area of R and B, over the area of R. It is R's precision."""
    region, mask = heatmap > threshold, mask.bool()
    return _defined(total(region & mask) / total(region), heatmap, mask)


@metric("Pointing game", "higher", "localization", "Zhang et al. 2016, arXiv:1608.00507")
def pointing_game(
    heatmap: Tensor, mask: Tensor, tolerance: Annotated[float, Range(0, 30, limit=8192)] = 0.0
) -> Tensor:
    """1 if L's maximum lies in B, or within `tolerance` pixels of it, else 0. Where it is tied,
    the share of the ties that do."""
    peaks = heatmap == heatmap.amax((-2, -1), keepdim=True)
    near = _distance_to(mask) <= tolerance if tolerance else mask.bool()
    return _defined(total(peaks & near) / total(peaks), heatmap, mask)


def _distance_to(mask: Tensor) -> Tensor:
    """From each pixel to the mask's nearest, in a straight line."""
    from scipy.ndimage import distance_transform_edt

    outside = ~mask.bool().reshape(-1, *mask.shape[-2:]).cpu().numpy()
    distances = np.stack([distance_transform_edt(one) for one in outside])
    return torch.from_numpy(distances).float().view(mask.shape).to(mask.device)


@metric("Rank accuracy", "higher", "localization", ARRAS)
def rank_accuracy(heatmap: Tensor, mask: Tensor) -> Tensor:
    """The share of the K hottest pixels that lie in B, K being B's area.

    Pixels that tie for the last places fill them in proportion.
    """
    heatmap, mask = torch.broadcast_tensors(heatmap, mask.bool())
    k = total(mask)
    values = ascending(heatmap.flatten(-2))
    cut = values.gather(-1, values.shape[-1] - k.clamp(min=1)[..., None])[..., None]  # the Kth
    above, tied = heatmap > cut, heatmap == cut
    hits = total(above & mask) + (k - total(above)) * total(tied & mask) / total(tied)
    return _defined(hits / k, heatmap, mask)


def total(values: Tensor) -> Tensor:
    """The sum over each image's pixels; for a region, its area."""
    return values.sum((-2, -1))


def _defined(score: Tensor, heatmap: Tensor, mask: Tensor) -> Tensor:
    """NaN where there is nothing to compare: a heatmap of zeros, or an empty mask."""
    return score.where((heatmap.amax((-2, -1)) > 0) & (total(mask) > 0), torch.nan)
