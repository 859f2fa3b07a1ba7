"""The relevance gain for half its passes. A race learns more from twice the images."""

from itertools import chain

import torch
from torch import Tensor

from xaikit.core.maps import choose
from xaikit.core.methods import metric
from xaikit.core.randomness import generators
from xaikit.metrics.removal import probabilities, schedule
from xaikit.model.fills import filler
from xaikit.model.working import WorkingCopy


@metric("Estimated gain", "higher", "faithfulness", passes=7, trusted=True)
def estimated_gain(model: WorkingCopy, images: Tensor, target: Tensor, relevance: Tensor) -> Tensor:
    """Each image uses either the odd or the even steps of `relevance_gain`, drawn at random, and
    counts them twice. On average that is its gain."""
    halves = [int(random.integers(2)) for random in generators(images, seed=0)]
    counts, places = schedule(images, relevance, steps=8, seed=0)
    steps, widths = counts[1:-1], (counts[2:] - counts[:-2]) / counts[-1]  # the two ends cancel

    def estimate(image: Tensor, blank: Tensor, place: Tensor, own: Tensor, half: int) -> Tensor:
        changed = [place < count for count in steps[half::2]]
        if not changed:  # the input has only one or two features
            return image.new_zeros(())
        inserting = (choose(pixels, image, blank) for pixels in changed)
        deleting = (choose(pixels, blank, image) for pixels in changed)
        inserted, deleted = probabilities(model, chain(inserting, deleting), own).view(2, -1)
        return (widths[half::2] * (inserted - deleted)).sum()

    singles = (x.split(1) for x in (images, filler(model, images, "mean"), places, target))
    return torch.stack(list(map(estimate, *singles, halves)))
