"""Explainers that hide parts of the image and watch the logit. They need no gradient."""

import math
from collections.abc import Iterator
from itertools import product, tee
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import XaikitError
from xaikit.core.maps import image_size
from xaikit.core.methods import Range, Seed, explainer
from xaikit.core.randomness import generators
from xaikit.model.fills import Baseline, filler
from xaikit.model.working import WorkingCopy

Pixels = Annotated[int | None, Range(1, 112, limit=8192)]


@explainer("Occlusion", "perturbation", "Zeiler and Fergus 2014, arXiv:1311.2901", passes=170)
def occlusion(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    window: Pixels = None,
    stride: Pixels = None,
    baseline: Baseline = "black",
) -> Tensor:
    """The logit's mean fall over the square windows that hide a pixel.

    By default the window is a seventh of the shorter side, and the stride half the window.
    """
    height, width = image_size(images)
    window = window or max(1, min(height, width) // 7)
    stride = stride or max(1, window // 2)
    if not stride <= window <= min(height, width):
        raise XaikitError(f"Occlusion needs stride <= window <= {min(height, width)}, the side.")
    corners = product(*(range(0, side - window + stride, stride) for side in (height, width)))
    windows = [(..., slice(y, y + window), slice(x, x + window)) for y, x in corners]

    hidden, clean = filler(model, images, baseline), model.logit(images, target)

    def occluded(place: tuple) -> Tensor:
        frame = images.clone()
        frame[place] = hidden[place]
        return frame

    logits = model.each(model.logit, map(occluded, windows), target)
    falls, cover = torch.zeros_like(images[:, :1]), torch.zeros_like(images[0, 0])
    for place, logit in zip(windows, logits, strict=True):
        falls[place] += (clean - logit).view(-1, 1, 1, 1)
        cover[place] += 1
    return falls / cover


@explainer("RISE", "perturbation", "Petsiuk, Das and Saenko 2018, arXiv:1806.07421", passes=1000)
def rise(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    masks: Annotated[int, Range(2, 4000, limit=100_000)] = 1000,
    cells: Annotated[int, Range(2, 16, limit=256)] = 7,
    keep: Annotated[float, Range(0.05, 0.95)] = 0.5,
    seed: Seed = 0,
) -> Tensor:
    """The mean logit over random masks that show a pixel, less the mean over all masks."""
    sources = generators(images, seed)
    per_image = [_random_masks(images, masks, cells, keep, random) for random in sources]
    to_apply, to_weigh = tee(map(torch.stack, zip(*per_image, strict=True)))
    logits = model.each(model.logit, (mask * images for mask in to_apply), target)

    clean = model.logit(images, target)  # taken off each logit, to keep the sums small
    weighted, shown = torch.zeros_like(images[:, :1]), torch.zeros_like(images[:, :1])
    total = torch.zeros_like(images[:, :1, :1, :1])
    for logit, mask in zip(logits, to_weigh, strict=True):
        change = (logit - clean).view_as(total)
        weighted += change * mask
        shown += mask
        total += change
    return (weighted / shown - total / masks).where(shown > 0, 0)


def _random_masks(
    images: Tensor, count: int, cells: int, keep: float, random: np.random.Generator
) -> Iterator[Tensor]:
    """Grids of zeros and ones, enlarged smoothly and shifted by up to a cell."""
    height, width = image_size(images)
    cell = (math.ceil(height / cells), math.ceil(width / cells))
    grids = torch.from_numpy(random.random((count, 1, 1, cells, cells)) < keep).to(images)
    for grid, (y, x) in zip(grids, random.integers(cell, size=(count, 2)).tolist(), strict=True):
        smooth = F.interpolate(grid, (height + cell[0], width + cell[1]), mode="bilinear")
        yield smooth[0, :, y : y + height, x : x + width]
