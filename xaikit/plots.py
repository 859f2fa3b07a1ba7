"""Pictures of samples, explanations and scores."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.patches import Patch
from matplotlib.text import Text
from torch import Tensor

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import Sign, image_size
from xaikit.evaluation.batch import as_samples
from xaikit.evaluation.explanation import Explanation
from xaikit.evaluation.registry import METRICS
from xaikit.figures import (
    AGAINST,
    BLUE,
    FOR,
    GREY,
    HEAT,
    WIDTH,
    Figure,
    caption,
    draw_heatmap,
    draw_image,
    draw_outline,
    draw_overlay,
    draw_signed,
    folded,
    heading,
    hide_empty,
    panels,
    shortened,
    wrap,
)
from xaikit.summary import Summary, number, summarize

Style = Literal["overlay", "signed", "plain"]
PER_ROW = 6
SMALL = 9  # points, for what is said of one image
GAP = 0.1  # inches between panels


def show(
    *things: Any,
    style: Style = "overlay",
    sign: Sign = "absolute",
    titles: Sequence[str] | None = None,
    masks: bool = True,
    limit: int = 12,
) -> Figure:
    """Draw some samples, or one or more explanations of them.

    Several explanations may be given one by one, in a list, or in a dict that names them.
    style: "overlay" lays the heatmap on the image, "signed" the evidence for and against, and
        "plain" draws the heatmap alone.
    titles: one for each explanation or, without explanations, for each image.
    masks: whether the ground truth is outlined in blue.
    limit: of more images than this, so many are drawn, from as many classes as possible.
    """
    if style not in get_args(Style):
        raise XaikitError(unknown("style", style, get_args(Style)))
    if not isinstance(limit, Integral) or limit < 1:
        raise XaikitError(f"limit is a number of images, from 1 up, not {limit!r}.")
    titles = [] if titles is None else list(titles)  # an array has no truth value
    if len(things) == 1 and isinstance(things[0], Mapping):
        titles, things = titles or list(map(str, things[0])), tuple(things[0].values())
    elif len(things) == 1 and isinstance(things[0], list | tuple):
        things = tuple(things[0]) if all(isinstance(x, Explanation) for x in things[0]) else things
    if not (things and all(isinstance(thing, Explanation) for thing in things)):
        if len(things) != 1:
            raise XaikitError("show takes some samples, or one or more explanations.")
        return _show_samples(things[0], titles, masks, limit)

    first = things[0]
    image_size(first.images)
    if not len(first):
        raise XaikitError("There are no images to show.")
    if any(thing.names != first.names for thing in things):
        raise XaikitError("Explanations that are shown together must be of the same images.")
    titles = titles or [thing.explainer.label for thing in things]
    if len(titles) < len(things):
        raise XaikitError(f"Got {len(titles)} titles for {len(things)} explanations.")
    chosen = spread(first.target.tolist(), limit)
    figure = _show_explanations([e[chosen] for e in things], titles, style, sign, masks)
    _footnote(figure, len(chosen), len(first), style)
    _fit_captions(figure, first.images)
    return figure


def spread(classes: Sequence[Any], limit: int) -> list[int]:
    """The positions of up to `limit` images: every class's first, then its second, and so on."""
    table = pd.Series(list(map(str, classes)))
    turn = table.groupby(table).cumcount()
    return sorted(turn.sort_values(kind="stable").index[:limit])


def _show_explanations(
    things: list[Explanation], titles: Sequence[str], style: Style, sign: Sign, masks: bool
) -> Figure:
    first = things[0]
    figure, places, across = _lay_out(len(first), len(things) + 1, first.images)
    width, title_width = _letters(figure, SMALL), _letters(figure, 11)
    facts = [_facts(e) for e in things]
    for i, (photo, *others) in enumerate(places):
        # What holds for all of an image's heatmaps goes above it, and the rest below each.
        own = [by_image[i] for by_image in facts]
        shared = [line for line in own[0] if all(line in lines for lines in own)]
        draw_image(photo, first.images[i], first.masks[i] if masks else None)
        heading(photo, "\n".join([shortened(first.names[i], width), *shared]), width, SMALL)
        for ax, e, title, lines in zip(others, things, titles, own, strict=False):
            draw_explanation(ax, e[i], style, sign, masks)
            rest = "\n".join(line for line in lines if line not in shared)
            ax.set_xlabel(folded(rest, width), parse_math=False, fontsize=SMALL)
            if across and i % PER_ROW == 0:
                ax.set_ylabel(folded(str(title), title_width - 2), parse_math=False, size=11)
            elif not across and (i == 0 or len(things) >= PER_ROW):
                heading(ax, str(title), title_width)
    hide_empty(figure)
    return figure


def draw_explanation(
    ax: Axes, e: Explanation, style: Style = "overlay", sign: Sign = "absolute", masks: bool = True
) -> None:
    """The heatmap of an explanation's first image."""
    image, mask = e.images[0], e.masks[0] if masks else None
    if style == "signed":
        draw_signed(ax, image, e.relevance()[0], mask)
    elif style == "overlay":
        draw_overlay(ax, image, e.heatmap(sign)[0], mask)
    else:
        draw_heatmap(ax, e.heatmap(sign)[0], mask)


@standard_modes()
def _read_outputs(e: Explanation) -> tuple[list[int], Tensor]:
    """The class that the model predicts for each image, and its confidence in every class."""
    logits = e.model.logits(e.model.as_input(e.images)).cpu()
    return logits.argmax(1).tolist(), e.model.outputs.to_probabilities(logits)


def _facts(e: Explanation) -> list[tuple[str, str]]:
    """For each image what the model says, and what is explained if that is something else."""
    predicted, confidence = _read_outputs(e)
    facts = []
    for i, target in enumerate(e.target.tolist()):
        is_value = e.model.outputs.task == "regression"
        if is_value:
            name = e.classes[i] if e.model.labels.names else "output"
            says = f"{name} = {confidence[i, target]:.3g}"
        else:
            says = f"{e.model.labels.name(predicted[i])} {percent(confidence[i, predicted[i]])}"
        if e.against is not None:
            question = "why " + e.captions[i].replace(", not ", ",\nnot ") + "?"
        elif target != predicted[i] and not is_value:
            question = f"why {e.classes[i]} ({percent(confidence[i, target])})?"
        else:
            question = ""
        facts.append((says, question))
    return facts


def percent(share: Any) -> str:
    """A share that is not rounded to nothing."""
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _lay_out(count: int, per_image: int, images: Tensor) -> tuple[Figure, np.ndarray, bool]:
    """A figure, each image's panels in it, and whether those form a column."""
    height, width = image_size(images)
    if width > 1.5 * height:  # no name would fit beside such a flat row
        across = False
    elif per_image > PER_ROW:
        across = count > 3
    else:  # the longer of the two lists runs across the page
        across = count > per_image and (count <= PER_ROW or per_image == 2)
    if across:  # in bands down the page
        bands = math.ceil(count / PER_ROW)
        figure, axes = _tiles(bands * per_image, min(count, PER_ROW), images, bands * 0.6)
        return figure, np.hstack(np.split(axes, bands)).T[:count], True
    rows, columns = wrap(per_image, PER_ROW)
    figure, axes = _tiles(count * rows, columns, images, count * rows * 0.6)
    return figure, axes.reshape(count, -1), False


def _grid(figure: Figure) -> np.ndarray:
    """The figure's panels, in rows and columns."""
    return np.reshape(figure.axes, figure.axes[0].get_gridspec().get_geometry())  # type: ignore


def _letters(figure: Figure, size: float) -> int:
    """About how many letters of this size fit above a panel."""
    return int(figure.get_figwidth() / _grid(figure).shape[1] * 118 / size)


def _fit_captions(figure: Figure, images: Tensor) -> None:
    """Shrink any caption that is longer than its panel, and add the height that they all need."""
    renderer, grid = FigureCanvasAgg(figure).get_renderer(), _grid(figure)

    def inches(part: Artist) -> np.ndarray:
        return np.divide(part.get_window_extent(renderer).size, figure.dpi)

    beside = max(inches(ax.yaxis.label)[0] for ax in grid[:, 0])
    wide = (figure.get_figwidth() - beside - GAP) / grid.shape[1] - GAP
    tall = wide * images.shape[2] / images.shape[3]
    for ax in figure.axes:
        _shrink(ax.title, inches(ax.title)[0] / wide)
        _shrink(ax.xaxis.label, inches(ax.xaxis.label)[0] / wide)
        _shrink(ax.yaxis.label, inches(ax.yaxis.label)[1] / tall)
    needed = sum(inches(key)[1] + GAP for key in figure.legends)
    for row in grid:
        above = max(inches(ax.title)[1] for ax in row)
        below = max(inches(ax.xaxis.label)[1] for ax in row)
        needed += above + tall + below + 2 * GAP
    figure.set_figheight(max(figure.get_figheight(), needed))
    # With images, matplotlib's first layout can leave a caption over the edge. Drawing is a second.
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]


def _shrink(text: Text, factor: float) -> None:
    text.set_fontsize(float(text.get_fontsize()) / max(1, factor))


def _footnote(figure: Figure, shown: int, count: int, style: Style = "plain") -> None:
    """The key to signed maps, and how many images are left out."""
    key = {"evidence for": FOR, "evidence against": AGAINST} if style == "signed" else {}
    if shown < count:
        key[f"{shown} of {count:,} images"] = "none"
    if key:
        patches = [Patch(color=colour, label=text) for text, colour in key.items()]
        figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)


def show_scored(e: Explanation, scores: Sequence[float], columns: int, sign: Sign) -> Figure:
    """Each image above its score and its heatmap, in a fixed number of columns."""
    height, width = image_size(e.images)
    figure, axes = panels(2, columns, WIDTH / columns * min(2, height / width) + 0.25)
    for i in range(len(e)):
        draw_image(axes[0, i], e.images[i], e.masks[i])
        draw_explanation(axes[1, i], e[i], sign=sign)
        caption(axes[1, i], number(scores[i]))
    for ax in axes[:, len(e) :].flat:
        ax.set_axis_off()
    return figure


def _show_samples(samples: Any, titles: Sequence[str], masks: bool, limit: int) -> Figure:
    everything = as_samples(samples)
    if titles or len(everything) <= limit:  # titles are those of the first images
        samples = everything[:limit]
    else:
        labels = {name: label for name, label, _ in everything.all_labels()}
        samples = everything[spread([labels.get(name) for name in everything.names], limit)]
    images = samples.images
    rows, columns = wrap(len(samples), PER_ROW)
    figure, axes = _tiles(rows, columns, images, rows * 0.45)
    width = _letters(figure, 11)
    names = [shortened(name, width) for name in samples.names]
    titles = [*titles, *names[len(titles) :]]
    for ax, image, mask, title in zip(axes.flat, images, samples.masks, titles, strict=False):
        draw_image(ax, image, mask if masks else None)
        heading(ax, str(title), width)
    hide_empty(figure)
    _footnote(figure, len(samples), len(everything))
    _fit_captions(figure, images)
    return figure


def _tiles(rows: int, columns: int, images: Tensor, text: float) -> tuple[Figure, np.ndarray]:
    """Panels in the shape of the images, with so many inches of the height left for text."""
    height, width = image_size(images)
    side = min(2.6, WIDTH / columns)
    tall = side * height / width + text / rows
    figure, axes = panels(rows, columns, tall, side * columns, squeeze=False)
    figure.set_layout_engine("compressed")
    return figure, axes


def show_grids(grids: Mapping[str, Any], mask: Tensor | None = None) -> Figure:
    """Small grids of numbers in [0, 1], each under its title, for cases to work out on paper."""
    side = min(2.8, WIDTH / len(grids))
    figure, axes = panels(1, len(grids), side + 0.3, side * len(grids), squeeze=False)
    for ax, (title, grid) in zip(axes.flat, grids.items(), strict=True):
        values = torch.as_tensor(grid).float().numpy(force=True)
        ax.imshow(values, cmap=HEAT, vmin=0, vmax=1)
        for (row, column), value in np.ndenumerate(values):
            ink = "white" if value < 0.6 else "black"
            ax.text(column, row, f"{value:.2g}", ha="center", va="center", color=ink, fontsize=13)
        ax.set_axis_off()
        caption(ax, title)
        if mask is not None:
            draw_outline(ax, mask)
    return figure


def plot_scores(scores: pd.DataFrame) -> Figure:
    """A panel per metric, with each explainer's mean and 95% interval. Controls are grey.

    It takes the result of `evaluate` or of `summarize`.
    """
    table = pd.DataFrame(scores if isinstance(scores, Summary) else summarize(scores), copy=True)
    table["row"] = table["explainer"]
    groups = table.columns[: list(table).index("model")]  # those of summarize(by=...)
    for name in ["model"] * (table["model"].nunique() > 1) + list(groups):
        table["row"] += " · " + table[name].astype(object).fillna("–").map(str)
    order = pd.factorize(table["explainer"])[0].argsort(kind="stable")
    rows, metrics = list(table["row"].iloc[order].unique()), table.groupby("metric", sort=False)
    height = 0.9 + 0.27 * len(rows)
    figure, axes = panels(*wrap(len(metrics), 4), height, sharey=True, squeeze=False)
    for ax, (metric, part) in zip(axes.flat, metrics, strict=False):
        _dots(ax, part, rows)
        if part["mean"].isna().all():
            _say_undefined(ax, str(metric))
        better = part["direction"].iloc[0]
        heading(ax, str(metric) + (f"\n{better} is better" if isinstance(better, str) else ""), 22)
    hide_empty(figure)
    return figure


def needs_mask(metric: str) -> bool:
    """Whether the kit's metric of this name, with any settings, compares with the ground truth."""
    method = METRICS.get(metric.partition("(")[0])
    return method is not None and "mask" in method.inputs


def _say_undefined(ax: Axes, metric: str) -> None:
    text = "undefined for\nevery image" + ":\nit needs a box\nor a mask" * needs_mask(metric)
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
    ax.set_xticks([])


def _dots(ax: Axes, part: pd.DataFrame, rows: list[str]) -> None:
    for row in part.to_dict("records"):
        y, is_control = rows.index(row["row"]), row["verdict"] == "control"
        colour = GREY if is_control else BLUE
        ax.plot([row["low"], row["high"]], [y, y], color=colour, lw=2)
        ax.plot(row["mean"], y, "s" if is_control else "o", color=colour, ms=7)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.locator_params("x", nbins=3)  # labels such as -0.0075 are wide
    ax.grid(color="#e6e6e6")
    ax.set_axisbelow(True)
