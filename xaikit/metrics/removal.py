"""Does the model mind when the most relevant pixels go? These rank by signed relevance.

For a regressor, its value takes the place of the probability.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.maps import choose, correlation, image_size, ranking
from xaikit.core.methods import Range, Seed, metric
from xaikit.core.randomness import generators, noise_like
from xaikit.imputation import impute
from xaikit.model.fills import Fill, filler
from xaikit.model.working import WorkingCopy

RISE = "Petsiuk, Das and Saenko 2018, arXiv:1806.07421"
SAMEK = "Samek et al. 2017, arXiv:1509.06321"
BHATT = "Bhatt et al. 2020, arXiv:2005.00631"
BLUECHER = "Blücher, Vielhaben and Strodthoff 2024, arXiv:2401.06654"
IMPUTED_TO = 1e-3  # of an image's range: a quarter of one 8-bit level
Steps = Annotated[int, Range(1, 100, limit=100_000)]
Patch = Annotated[int | None, Range(1, 56, limit=8192)]


@metric("Deletion", "lower", "faithfulness", RISE, passes=20)
def deletion(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    steps: Steps = 20,
    fill: Fill = "black",
    seed: Seed = 0,
) -> Tensor:
    """The area under the target's probability as pixels are removed, most relevant first."""
    shares, curves = curve(model, images, target, relevance, steps, fill, seed)
    return torch.trapezoid(curves, shares)


@metric("Insertion", "higher", "faithfulness", RISE, passes=20)
def insertion(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    steps: Steps = 20,
    fill: Fill = "black",
    seed: Seed = 0,
) -> Tensor:
    """The area under the target's probability as pixels are put back, most relevant first."""
    shares, curves = curve(model, images, target, relevance, steps, fill, seed, insert=True)
    return torch.trapezoid(curves, shares)


@metric("Relevance gain", "higher", "faithfulness", BLUECHER, passes=16)
def relevance_gain(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    steps: Steps = 8,
    fill: Fill = "mean",
    seed: Seed = 0,
) -> Tensor:
    """The insertion area less the deletion area. On average a random order scores 0, whatever
    the fill. Also called symmetric relevance gain."""
    counts, places = schedule(images, relevance, steps, seed)
    blank = filler(model, images, fill)
    deleting = (choose(places < count, blank, images) for count in counts)
    inserting = (choose(places < count, images, blank) for count in counts[1:-1])
    table = probabilities(model, chain(deleting, inserting), target)

    deleted, between = table[:, : len(counts)], table[:, len(counts) :]
    # Insertion starts where deletion ends, and ends where it starts.
    inserted = torch.cat([deleted[:, -1:], between, deleted[:, :1]], dim=1)
    return torch.trapezoid(inserted - deleted, counts.to(images) / counts[-1])


def curve(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    steps: int = 20,
    fill: Fill = "black",
    seed: int = 0,
    insert: bool = False,
) -> tuple[Tensor, Tensor]:
    """The shares of pixels changed, from 0 to 1, and each image's probability at every share."""
    counts, places = schedule(images, relevance, steps, seed)
    blank = filler(model, images, fill)
    start, end = (blank, images) if insert else (images, blank)
    frames = (choose(places < count, end, start) for count in counts)
    return counts.to(images) / counts[-1], probabilities(model, frames, target)


def schedule(images: Tensor, relevance: Tensor, steps: int, seed: int) -> tuple[Tensor, Tensor]:
    """How many pixels have changed at each step, from none to all, and each pixel's turn."""
    counts = (torch.arange(steps + 1) * relevance[0].numel() // steps).unique()
    places = ranking(relevance, images, seed)
    places = places[:, None] if images.ndim == 4 else places  # all channels go together
    return counts.to(images.device), places


def probabilities(model: WorkingCopy, frames: Iterable[Tensor], target: Tensor) -> Tensor:
    """The target's probability (images, frames), or NaN where it is too saturated to move."""
    table = torch.stack(list(model.each(model.confidence, frames, target)), dim=1)
    return table.where(~model.outputs.is_saturated(table)[:, None], torch.nan)


@metric("Region perturbation", "higher", "faithfulness", SAMEK, passes=50)
def region_perturbation(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    patches: Steps = 50,
    patch: Patch = None,
    fill: Fill = "blur",
    seed: Seed = 0,
) -> Tensor:
    """The mean fall in probability as 1, 2, ... patches are replaced, most relevant first.

    The patches tile the image. By default their side is a sixteenth of the image's.
    """
    sums, spread = _tiles(images, relevance, patch)
    blank, places = filler(model, images, fill), spread(ranking(sums, images, seed))
    counts = range(min(patches, sums[0].numel()) + 1)
    frames = (choose(places < count, blank, images) for count in counts)
    before, *after = probabilities(model, frames, target).unbind(1)
    return (before - torch.stack(after)).mean(0)


@metric("ROAD", "higher", "faithfulness", "Rong et al. 2022, arXiv:2202.00449", passes=4)
def road(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    shares: Annotated[tuple[float, ...], Range(0, 0.99)] = (0.2, 0.4, 0.6, 0.8),
    noise: Annotated[float, Range(0, 0.1, limit=1)] = 0.01,
    seed: Seed = 0,
) -> Tensor:
    """The mean fall in probability when these shares of the pixels, the most relevant, are
    imputed from their neighbours, with a little noise. The holes' shape then gives less away."""
    image_size(images)
    places = ranking(relevance, images, seed)
    (normal,) = noise_like(images, "normal", 1, seed)

    def imputed(share: float) -> Tensor:
        holes = places < int(share * places[0].numel())
        return impute(images, holes, IMPUTED_TO) + noise * holes[:, None] * normal

    frames = chain([images], map(imputed, np.atleast_1d(shares)))
    before, *after = probabilities(model, frames, target).unbind(1)
    return before - torch.stack(after).mean(0)


@metric("Faithfulness correlation", "higher", "faithfulness", BHATT, passes=50)
def faithfulness_correlation(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    draws: Annotated[int, Range(3, 200, limit=100_000)] = 50,
    share: Annotated[float, Range(0.01, 0.9)] = 0.1,
    patch: Patch = None,
    fill: Fill = "black",
    seed: Seed = 0,
) -> Tensor:
    """Over random sets of patches, each this share of them all: the correlation between a set's
    summed relevance and the fall in the logit when it is removed."""
    sums, spread = _tiles(images, relevance, patch)
    count, blank = sums[0].numel(), filler(model, images, fill)
    numbers = np.tile(np.arange(count), (draws, 1))
    orders = np.stack([random.permuted(numbers, axis=1) for random in generators(images, seed)], 1)
    sets = torch.from_numpy(orders < max(1, round(share * count))).to(images.device)
    sets = sets.view(draws, *sums.shape)

    frames = (choose(spread(removed), blank, images) for removed in sets)
    logits = torch.stack(list(model.each(model.logit, frames, target)))
    falls = model.logit(images, target) - logits
    # Less any one patch's value, a constant heatmap sums to exactly zero for every set.
    claimed = ((sums - sums[:, :1, :1]) * sets).sum((2, 3))
    return correlation(claimed.T, falls.T)


def _tiles(images: Tensor, relevance: Tensor, patch: int | None) -> tuple[Tensor, Callable]:
    """The relevance summed in square patches, and a function from patches back to pixels."""
    height, width = image_size(images)
    side = patch or max(1, min(height, width) // 16)
    padded = F.pad(relevance, (0, -width % side, 0, -height % side))
    rows, columns = (torch.arange(n, device=images.device) // side for n in (height, width))
    sums = F.avg_pool2d(padded[:, None], side, divisor_override=1)[:, 0]
    return sums, lambda tiles: tiles[:, None, rows[:, None], columns]
