"""Finding a fixed region that the model relies on, such as that of a watermark.

Heatmaps and recurring edges only propose a region. It is suspect if changing it moves the
model's answers more than changing any of its mirror images does. Those are as large and as near
the middle, so an object that is merely central lies in them all alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.analysis.regions import (
    GRID,
    as_mask,
    controls,
    hidden,
    lopsided_box,
    lopsidedness,
    recurring_mark,
)
from xaikit.analysis.survey import ALL, FEWEST, Survey
from xaikit.core.statistics import LEVEL
from xaikit.model.working import WorkingCopy, select
from xaikit.samples.containers import Box
from xaikit.summary import paired_test

MOST_CLASSES, MOST_IMAGES = 12, 48  # that are searched, and of each
HOTTER = 1.5  # than each of its mirror images, for a region to be worth hiding
EFFECT = 0.1  # beyond the control's, for a region to be suspect


class Effect(NamedTuple):
    """How far the model's answers move when a region is changed, and when its control is.

    That is in probability, or in standard deviations of a regressor's output.
    """

    before: float  # the mean confidence
    change: float
    control: float  # the largest change under any mirror image of the region
    p: float  # one-sided
    order: np.ndarray  # of the images, from the most affected

    def is_clear(self, level: float) -> bool:
        return self.change - self.control >= EFFECT and self.p < level


@dataclass(frozen=True, eq=False)
class Finding:
    """A region in the images of one class."""

    group: str  # the class, or "all images"
    box: Box  # in pixels of the images as the model sees them
    is_mark: bool  # the same edges recur there from image to image
    heat: float  # its share of the mean heatmap
    rows: np.ndarray = field(repr=False)  # the images tried, the most affected first
    hiding: Effect = field(repr=False)  # how far the confidence falls without it
    pasting: Effect | None = field(repr=False)  # how far a mark draws other images to the class
    is_suspect: bool = False


def searched_groups(survey: Survey) -> list[str]:
    """All images together, and the classes whose mean heatmaps are the most lopsided."""
    groups = survey.groups()
    if len(groups.pop(ALL)) < FEWEST or min(survey.size) < GRID:
        return []
    peaks = {k: float(lopsidedness(survey.mean_heat(x, GRID)).max()) for k, x in groups.items()}
    return [ALL, *sorted(groups, key=lambda name: -peaks[name])[:MOST_CLASSES]]


def search(survey: Survey, names: list[str]) -> list[Finding]:
    """The suspect regions of these groups, the most needed first, and then any other marks."""
    groups = survey.groups()
    tried = [finding for name in names for finding in _test_regions(survey, name, groups[name])]
    effects = [[effect for effect in (x.hiding, x.pasting) if effect] for x in tried]
    level = LEVEL / max(1, sum(map(len, effects)))  # Bonferroni
    judged = [
        replace(finding, is_suspect=any(effect.is_clear(level) for effect in own))
        for finding, own in zip(tried, effects, strict=True)
    ]
    found = [x for x in judged if x.is_suspect or x.is_mark]
    return sorted(found, key=lambda x: (not x.is_suspect, x.hiding.control - x.hiding.change))


def overlap(a: Box, b: Box) -> bool:
    return a.left < b.right and b.left < a.right and a.top < b.bottom and b.top < a.bottom


def _test_regions(survey: Survey, group: str, members: np.ndarray) -> Iterator[Finding]:
    """Test the group's recurring mark, and its hottest lopsided region unless that is the mark."""
    rows, mean = subsample(members), survey.mean_heat(members, GRID)
    images, target = survey.images(rows), torch.tensor(survey.table["target"].to_numpy()[rows])
    heat = F.interpolate(mean[None, None], survey.size)[0, 0]
    heat /= heat.sum().clamp(min=1e-9)

    def test(box: Box, is_mark: bool) -> Finding:
        region = as_mask(box, survey.size)
        hiding = _effect(survey.model, images, target, region, hidden, sign=-1)
        pasting = _paste(survey, members, images, target, region) if is_mark else None
        share = float(heat[region].sum())
        return Finding(group, box, is_mark, share, rows[hiding.order], hiding, pasting)

    hot = lopsided_box(mean, survey.size)
    if mark := recurring_mark(images):
        yield (found := test(mark, is_mark=True))
        if overlap(mark, hot) and found.hiding.is_clear(LEVEL):
            return
    region = as_mask(hot, survey.size)
    if all(heat[region].sum() > HOTTER * heat[other].sum() for other in controls(region)):
        yield test(hot, is_mark=False)


def _paste(
    survey: Survey, members: np.ndarray, images: Tensor, target: Tensor, region: Tensor
) -> Effect | None:
    """Copy the region onto images of other classes. A model that also knows the object can do
    without a mark, and yet be misled by it."""
    others = subsample(np.setdiff1d(survey.table.index, members))
    if len(others) < FEWEST:
        return None
    sources = images[torch.arange(len(others)) % len(images)]

    def pasted(plain: Tensor, part: Tensor) -> Tensor:
        return torch.where(part.to(plain.device), sources, plain)

    label = survey.table["label"].iloc[members[0]]  # or -1, and then the commonest answer serves
    own = (torch.tensor(label) if label >= 0 else target.mode().values).expand(len(others))
    return _effect(survey.model, survey.images(others), own, region, pasted, sign=1)


def _effect(
    model: WorkingCopy, images: Tensor, target: Tensor, region: Tensor, edit: Callable, sign: int
) -> Effect:
    """Edit the region, and then each of its controls. `sign` is 1 if a rise counts, -1 a fall."""
    edited = (edit(images, part) for part in (region, *controls(region)))
    logits = [model.logits(x).cpu().double() for x in chain([images], edited)]
    confidence = torch.stack([select(model.outputs.to_probabilities(x), target) for x in logits])
    odds = torch.stack([model.outputs.log_odds(x, target) for x in logits])

    # The size of the effect is told in probability. Log-odds do not saturate, so they are tested.
    changes, shifts = sign * (confidence[1:] - confidence[0]), sign * (odds[1:] - odds[0])
    if model.outputs.task == "regression":  # a change either way counts
        changes = shifts = shifts.abs() / odds[0].std().clamp(min=1e-12)
    control = 1 + int(changes[1:].mean(1).argmax())
    gap, p = paired_test(shifts[0], shifts[control])
    before, change, other = (float(x.mean()) for x in (confidence[0], *changes[[0, control]]))
    order = shifts[0].argsort(descending=True).numpy()
    return Effect(before, change, other, p / 2 if gap > 0 else 1.0, order)


def subsample(rows: np.ndarray) -> np.ndarray:
    """At most MOST_IMAGES of the rows, drawn at random but the same every time."""
    return np.random.default_rng(0).permutation(rows)[:MOST_IMAGES]
