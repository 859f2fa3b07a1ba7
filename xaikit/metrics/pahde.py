"""Three metrics as the code of Pahde et al. 2023 computes them, for `protocol="pahde"`.

Under that protocol they stand in for the kit's metrics of the same names.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import NotApplicable
from xaikit.core.maps import image_size, ranking, to_relevance
from xaikit.core.methods import Seed, metric
from xaikit.core.precision import in_double
from xaikit.metrics.removal import Patch, Steps, probabilities
from xaikit.metrics.stability import FIXED_MAPS, Draws, Radius, noisy_copies, other_classes, ssim
from xaikit.model.working import WorkingCopy

PAHDE = "Pahde et al. 2023, arXiv:2211.17174"
variant = partial(metric, citation=PAHDE, trusted=True)


@variant("Region perturbation", "higher", "faithfulness", passes=50)
def region_perturbation(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    patches: Steps = 50,
    patch: Patch = 14,
    seed: Seed = 0,
) -> Tensor:
    """The mean fall in probability as 0, 1, 2, ... patches are box-blurred, most relevant first.

    A patch may lie anywhere that it overlaps no earlier one. Once none fits, the image stays.
    """
    side = patch or 14
    if side > min(image_size(images)):
        raise NotApplicable(f"A patch of {side} pixels does not fit into the image.")
    sums = F.avg_pool2d(in_double(relevance[:, None]), side, stride=1)[:, 0]
    places = ranking(sums, images, seed).cpu()
    series = [
        _blurred_in_turn(image, _corners(order, side, patches), side)
        for image, order in zip(images, places, strict=True)
    ]
    table = probabilities(model, map(torch.stack, zip(*series, strict=True)), target)
    return (table[:, :1] - table).mean(1)


def _corners(places: Tensor, side: int, count: int) -> Iterator[tuple[int, int] | None]:
    """The top left corner of the best patch that is still free, again and again."""
    places, taken = places.clone(), places.numel()
    for _ in range(count):
        top, left = divmod(int(places.argmin()), places.shape[1])
        yield None if places[top, left] == taken else (top, left)
        places[max(0, top - side + 1) : top + side, max(0, left - side + 1) : left + side] = taken


def _blurred_in_turn(image: Tensor, corners: Iterator, side: int) -> Iterator[Tensor]:
    """The image, then with one more patch replaced by its 15 x 15 box blur each time."""
    yield image
    for corner in corners:
        if corner is not None:
            top, left = corner
            padded = F.pad(image, (7, 7, 7, 7), mode="replicate")
            around = padded[:, top : top + side + 14, left : left + side + 14]
            image = image.clone()
            image[:, top : top + side, left : left + side] = F.avg_pool2d(around, 15, stride=1)
        yield image


@variant("Average sensitivity", "lower", "robustness", passes=20, perfect=FIXED_MAPS)
def average_sensitivity(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    draws: Draws = 10,
    radius: Radius = 0.2,
    seed: Seed = 0,
) -> Tensor:
    """The mean of |r(x + noise) - r(x)| / |x|, where x is the normalised input, and r is the
    relevance over its root mean square."""
    in_pixels = radius * model.std.to(images).view(-1, *[1] * (images.ndim - 2))
    changes = []
    for noisy in noisy_copies(images, draws, in_pixels, seed):
        change = _scaled(to_relevance(explain(noisy, target))) - _scaled(relevance)
        changes.append(change.norm(dim=1))
    return torch.stack(changes).mean(0) / in_double(model.normalize(images).flatten(1).norm(dim=1))


@variant("Random logit", "lower", "randomization", passes=2)
def random_logit(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    seed: Seed = 42,
) -> Tensor:
    """The structural similarity of the relevance to another class's, each over its root mean
    square and in one row. One draw serves all images: of 1,000 classes it is 102, or else 103."""
    others = [
        sorted(classes)[np.random.RandomState(seed).randint(len(classes))]
        for classes in other_classes(model, target, explain)
    ]
    other = to_relevance(explain(images, target.new_tensor(others)))
    window = (1, min(7, relevance[0].numel()))
    return ssim(_scaled(relevance)[:, None], _scaled(other)[:, None], window, data_range=2)


def _scaled(relevance: Tensor) -> Tensor:
    """Each map as one row, over its root mean square."""
    rows = in_double(relevance.flatten(1))
    return rows / rows.square().mean(1, keepdim=True).sqrt()
