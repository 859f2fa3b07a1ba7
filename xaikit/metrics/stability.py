"""Does the explanation stay put when it should, and change when it should?

These explain again, through `explain(images, target, model=...)`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import NotApplicable
from xaikit.core.isolation import private_copy
from xaikit.core.maps import Sign, correlation, image_size, mean_ranks, to_heatmap, to_relevance
from xaikit.core.methods import Range, Seed, metric
from xaikit.core.precision import in_double
from xaikit.core.randomness import generators, noise_like
from xaikit.model.working import WorkingCopy, sibling

YEH = "Yeh et al. 2019, arXiv:1901.09392"
ADEBAYO = "Adebayo et al. 2018, arXiv:1810.03292"
_SHUFFLED: WeakKeyDictionary = WeakKeyDictionary()  # by model, its latest shuffled copy
FIXED_MAPS = dict.fromkeys(("center", "uniform"), "it never changes")
Draws = Annotated[int, Range(1, 50, limit=1000)]
Radius = Annotated[float, Range(0, 0.2, limit=100)]


@metric("Average sensitivity", "lower", "robustness", YEH, passes=20, perfect=FIXED_MAPS)
def average_sensitivity(
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    draws: Draws = 10,
    radius: Radius = 0.05,
    seed: Seed = 0,
) -> Tensor:
    """The mean of |r(x + noise) - r(x)| / |r(x)|; r is the relevance, and the noise is uniform."""
    return _changes(images, target, relevance, explain, draws, radius, seed).mean(0)


@metric("Max sensitivity", "lower", "robustness", YEH, passes=20, perfect=FIXED_MAPS)
def max_sensitivity(
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    draws: Draws = 10,
    radius: Radius = 0.05,
    seed: Seed = 0,
) -> Tensor:
    """The largest |r(x + noise) - r(x)| / |r(x)|; r is the relevance, and the noise is uniform."""
    return _changes(images, target, relevance, explain, draws, radius, seed).amax(0)


def _changes(
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    draws: int,
    radius: float,
    seed: int,
) -> Tensor:
    changes = []
    for noisy in noisy_copies(images, draws, radius, seed):
        change = to_relevance(explain(noisy, target)) - relevance
        changes.append(change.flatten(1).norm(dim=1) / relevance.flatten(1).norm(dim=1))
    return torch.stack(changes)


def noisy_copies(images: Tensor, draws: int, radius: float | Tensor, seed: int) -> Iterator[Tensor]:
    """The images with uniform noise within the radius, so many times."""
    return (images + radius * unit for unit in noise_like(images, "uniform", draws, seed))


@metric("Random logit", "lower", "randomization", "Sixt et al. 2020, arXiv:1912.09818", passes=2)
def random_logit(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    heatmap: Tensor,
    explain: Callable,
    sign: Sign,
    seed: Seed = 0,
) -> Tensor:
    """The structural similarity of the heatmap to that of another class, drawn at random."""
    others = _random_classes(model, images, target, explain, seed)
    return ssim(heatmap, to_heatmap(explain(images, others), sign))


@metric("Class correlation", "lower", "randomization", passes=2)
def class_correlation(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    explain: Callable,
    seed: Seed = 0,
) -> Tensor:
    """The correlation of the relevance with that for another class, drawn at random.

    Unlike `random_logit` it sees signs, so evidence for one class may be evidence against another.
    """
    others = _random_classes(model, images, target, explain, seed)
    return correlation(relevance, to_relevance(explain(images, others)))


def _random_classes(
    model: WorkingCopy, images: Tensor, target: Tensor, explain: Callable, seed: int
) -> Tensor:
    pairs = zip(generators(images, seed), other_classes(model, target, explain), strict=True)
    drawn = [classes[random.integers(len(classes))] for random, classes in pairs]
    return target.new_tensor(drawn)


def other_classes(model: WorkingCopy, target: Tensor, explain: Callable) -> list[list[int]]:
    """For each image, the classes that could be explained in place of its target."""
    if (count := model.labels.count) == 1:
        raise NotApplicable("It needs a second output, and this regressor has one.")
    against = getattr(explain, "against", None)  # a class that cannot be explained against itself
    if count == 2 and against is not None:
        raise NotApplicable("Beside the target and `against`, it needs a third class.")
    return [
        [c for c in (*range(own + 1, count), *range(own)) if c != against]
        for own in target.tolist()
    ]


@metric("Parameter randomization", "lower", "randomization", ADEBAYO, passes=2)
def parameter_randomization(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    heatmap: Tensor,
    explain: Callable,
    sign: Sign,
    depth: Annotated[float, Range(0.01, 1)] = 1.0,
    seed: Seed = 0,
) -> Tensor:
    """The rank correlation of the heatmap with that of a model whose weights are shuffled.

    `depth` is the share of the layers that are shuffled, counted back from the last declared.
    """
    other = to_heatmap(explain(images, target, model=shuffled(model, depth, seed)), sign)
    return correlation(*(in_double(mean_ranks(maps.flatten(1))) for maps in (heatmap, other)))


def shuffled(model: WorkingCopy, depth: float, seed: int) -> WorkingCopy:
    """A copy in which the entries of each weight matrix and kernel have changed places."""
    if _SHUFFLED.get(model, [None])[0] != (depth, seed):
        net, random = private_copy(model.net), np.random.default_rng(seed)
        weights = [weight.data for weight in net.parameters() if weight.ndim > 1]
        for weight in weights[::-1][: int(np.ceil(depth * len(weights)))]:
            order = torch.from_numpy(random.permutation(weight.numel()))
            weight.copy_(weight.flatten()[order].view(weight.shape))
        _SHUFFLED[model] = (depth, seed), sibling(model, net)
    copy = _SHUFFLED[model][1]
    copy.expect(math.inf if model.fast_graph else 0)
    return copy


def ssim(
    a: Tensor, b: Tensor, window: tuple[int, int] | None = None, data_range: float = 1
) -> Tensor:
    """The mean structural similarity of maps (N, H, W) over all windows, by default of 7 x 7."""
    height, width = window or (min(7, *image_size(a[:, None])),) * 2
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    moments = in_double(torch.stack([a, b, a * a, b * b, a * b], dim=1))
    means = F.avg_pool2d(F.avg_pool2d(moments, (height, 1), 1), (1, width), 1)
    mean_a, mean_b, square_a, square_b, product = means.unbind(1)
    unbiased = height * width / (height * width - 1)
    covariance = unbiased * (product - mean_a * mean_b)
    variances = unbiased * (square_a - mean_a**2 + square_b - mean_b**2)
    luminance = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    return (luminance * (2 * covariance + c2) / (variances + c2)).mean((1, 2))
