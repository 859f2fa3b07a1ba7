"""An audit's pictures."""

import numpy as np
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor

from xaikit.analysis.regions import as_mask, hidden
from xaikit.analysis.survey import Survey
from xaikit.analysis.suspects import Finding, subsample
from xaikit.figures import (
    WIDTH,
    Figure,
    draw_heatmap,
    draw_image,
    draw_outline,
    draw_overlay,
    heading,
    hide_empty,
    panels,
    shortened,
)
from xaikit.plots import SMALL, percent
from xaikit.samples.containers import Box

COLUMNS, LETTERS = 6, 19


def draw_finding(survey: Survey, finding: Finding) -> Figure:
    """The region in the mean image and in those that it matters most to, and enlarged below."""
    box, region = finding.box, as_mask(finding.box, survey.size)
    images = survey.images(finding.rows)
    count = min(len(images), COLUMNS - 2)
    pictures = [images.mean(0), *images[:count], hidden(images[:1], region)[0]]
    names = [shortened(survey.samples.names[row], LETTERS) for row in finding.rows[:count]]
    titles = [f"{shortened(finding.group, LETTERS)}\nmean image", *names, f"{names[0]}\nhidden"]
    rows, columns = slice(int(box.top), int(box.bottom)), slice(int(box.left), int(box.right))
    shapes = [min(2, h / w) for h, w in (survey.size, region[rows, columns].shape)]
    figure, axes = panels(2, COLUMNS, WIDTH / COLUMNS * sum(shapes) / 2 + 0.2, height_ratios=shapes)
    for (above, below), picture, title in zip(axes.T, pictures, titles, strict=False):
        draw_image(above, picture, region)
        heading(above, title, LETTERS, SMALL)
        draw_image(below, picture[:, rows, columns])
    hide_empty(figure)
    return figure


def draw_class(survey: Survey, rows: np.ndarray, boxes: list[Box]) -> Figure:
    """A row for the means and the confident mistakes, and one for each kind of heatmap."""
    kinds = survey.kinds(rows)
    height, width = survey.size
    tall = WIDTH / COLUMNS * min(2, height / width) + 0.4
    figure, axes = panels(1 + len(kinds), COLUMNS, tall, squeeze=False)
    photo, heat, *others = axes[0]
    draw_image(photo, survey.images(subsample(rows)).mean(0))
    heading(photo, "mean image", LETTERS)
    _draw_mean(heat, survey, rows, "mean heatmap")
    for box in boxes:
        draw_outline(photo, as_mask(box, survey.size))
        draw_outline(heat, as_mask(box, survey.size))
    _draw_examples(others, survey, survey.mistakes(rows))
    for number, (kind, (first, *others)) in enumerate(zip(kinds, axes[1:], strict=True), 1):
        _draw_mean(first, survey, kind.rows, f"kind {number}: {percent(kind.share)}")
        _draw_examples(others, survey, kind.rows)
    hide_empty(figure)
    return figure


def _draw_mean(ax: Axes, survey: Survey, rows: np.ndarray, title: str) -> None:
    draw_heatmap(ax, _enlarged(survey.mean_heat(rows), survey))
    heading(ax, title, LETTERS)


def _draw_examples(axes: list[Axes], survey: Survey, rows: np.ndarray) -> None:
    rows = rows[: len(axes)]
    for ax, row, image in zip(axes, rows, survey.images(rows) if len(rows) else [], strict=False):
        draw_overlay(ax, image, _enlarged(survey.heatmaps[row], survey))
        facts = survey.table.iloc[row]
        if survey.model.outputs.task == "regression":
            says = f"output = {facts['confidence']:.3g}"
        else:
            says = f"{facts['prediction']} {percent(facts['confidence'])}"
        if len(survey.mistakes(np.array([row]))):
            says = f"wrong: {says}"
        heading(ax, f"{shortened(facts['image'], LETTERS)}\n{says}", LETTERS, SMALL)


def _enlarged(heatmap: Tensor, survey: Survey) -> Tensor:
    return F.interpolate(heatmap.float()[None, None], survey.size, mode="bilinear")[0, 0]
