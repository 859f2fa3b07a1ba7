"""The mean deletion and insertion curves of explainers, and the area between them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from torch import nn

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.methods import Method
from xaikit.evaluation.batch import Batch, as_samples
from xaikit.evaluation.explanation import Explanation
from xaikit.evaluation.plan import Plan, make_plan
from xaikit.evaluation.registry import METRICS, configure
from xaikit.figures import BLUE, GREY, INK, RED, WIDTH, Figure, heading, hide_empty, panels, wrap
from xaikit.metrics.removal import curve, relevance_gain
from xaikit.summary import interval, number

RANDOM, CENTER = "random", "center"  # the controls that are drawn
SHADE = "#f0e8d0"
LINES = {
    "most relevant first (deletion)": RED,
    "least relevant first (insertion, read backwards)": BLUE,
}


@standard_modes()
def plot_curves(
    model: nn.Module | Mapping[str, nn.Module],
    samples: Any,
    explainers: Any = "grad_cam",
    *,
    progress: bool = True,
    **options: Any,
) -> Figure:
    """A panel per explainer: the target's mean probability as pixels are removed, with 95% bands.

    One curve removes the most relevant pixels first, and the other the least relevant. That is
    the insertion curve from right to left, so the area between the two is the relevance gain.

    options: `steps`, `fill` and `seed` as in `relevance_gain`, and those of `evaluate`.
    """
    samples = as_samples(samples)
    own = {name: options.pop(name) for name in ("steps", "fill") if name in options}
    plan = make_plan(model, samples, explainers, configure("relevance_gain", **own), **options)
    return draw_curves(plan, plan.batches(samples, "Removing pixels" if progress else None))


@standard_modes()
def draw_curves(plan: Plan, images: Batch | Iterable[Batch], model: str | None = None) -> Figure:
    """The curves of a plan's explainers for one of its models, or by default for all.

    They have the settings of the plan's relevance gain, if it has that metric.
    """
    batches = [images] if isinstance(images, Batch) else images
    models = list(plan.models) if model is None else [model]
    methods = [
        e for e in plan.explainers if not e.is_control or e.name in [*plan.asked, RANDOM, CENTER]
    ]
    grids, curves = _measure(plan, batches, models, methods)

    shown = [
        (e, name) for e in methods for name in models if e.name != RANDOM or RANDOM in plan.asked
    ]
    rows, columns = wrap(len(shown), 4)
    figure, axes = panels(rows, columns, 2.1 + 1.1 / rows, WIDTH, sharey=True, squeeze=False)
    for ax, (method, name) in zip(axes.flat, shown, strict=False):
        title = method.name + " (control)" * method.is_control + f" · {name}" * (len(models) > 1)
        shares, found = grids.get(name, np.empty(0)), curves[method.name, name]
        if len(found):
            _draw_pair(ax, shares, found)
        else:
            ax.plot([], [])
            ax.text(0.5, 0.5, "undefined", ha="center", color=GREY, transform=ax.transAxes)
        if len(found) and len(noise := curves.get((RANDOM, name), np.empty(0))):
            ax.plot(shares, np.mean(noise, (0, 1)), ":", color=INK, lw=1.5)
        heading(ax, f"{title}\n{_gain(shares, found, curves)}", 100 // columns, 10)
        ax.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    hide_empty(figure)

    is_value = all(plan.models[name].outputs.task == "regression" for name in models)
    for ax in axes[:, 0]:
        ax.set_ylabel("output" if is_value else "probability")
    if not is_value:
        axes[0, 0].set_ylim(0, 1.02)
    for ax in axes.flat[max(0, len(shown) - columns) : len(shown)]:
        ax.set_xlabel("pixels removed")
    key: list[Any] = [Line2D([], [], color=c, lw=2, label=text) for text, c in LINES.items()]
    key[1].set_linestyle("--")
    key.append(Patch(color=SHADE, label="relevance gain"))
    if any(e.name == RANDOM for e in methods):
        key.append(Line2D([], [], color=INK, ls=":", label="in random order (control)"))
    figure.legend(handles=key, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _measure(
    plan: Plan, batches: Iterable[Batch], models: list[str], methods: list[Method]
) -> tuple[dict[str, np.ndarray], dict[tuple[str, str], np.ndarray]]:
    """Each model's shares removed and, by explainer and model, the curves (images, 2, shares)."""
    gains = [metric for metric in plan.metrics if metric.function is relevance_gain]
    settings = (gains[0] if gains else METRICS["relevance_gain"]).settings
    grids: dict[str, np.ndarray] = {}
    parts: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for batch in batches:
        with plan.at_work():
            for name in models:
                for method, e in zip(methods, plan.explain(batch, name, methods), strict=True):
                    if isinstance(e, NotApplicable):
                        if len(models) == 1 and plan.asked == [method.name]:
                            raise e
                        continue
                    has_heat = e.heatmap(plan.sign).flatten(1).amax(1).cpu() > 0
                    if has_heat.any():
                        grids[name], pairs = _pairs(e[has_heat], settings)
                        parts[method.name, name] += [x for x in pairs if np.isfinite(x).all()]
    if not any(parts.values()):
        why = next(iter(plan.problems.values()), "Every heatmap is empty, or does not apply.")
        raise XaikitError(f"There is no curve to draw. {why}")
    return grids, {
        (e.name, name): np.array(parts[e.name, name]) for e in methods for name in models
    }


def _pairs(e: Explanation, settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The shares removed, and both curves of each image at those."""
    inputs = e.model, e.images, e.target, e.relevance()
    shares, deleted = (x.cpu().numpy() for x in curve(*inputs, **settings))
    inserted = curve(*inputs, **settings, insert=True)[1].cpu().numpy()
    grid = np.union1d(shares, 1 - shares)  # they differ where the steps are unequal
    pairs = [
        [np.interp(grid, shares, down), np.interp(1 - grid, shares, up)]
        for down, up in zip(deleted, inserted, strict=True)
    ]
    return grid, np.array(pairs)


def _draw_pair(ax: Axes, shares: np.ndarray, curves: np.ndarray) -> None:
    ax.fill_between(shares, *curves.mean(0), color=SHADE, lw=0)
    for side, (colour, dashes) in enumerate(zip(LINES.values(), ("-", "--"), strict=True)):
        mean, low, high = np.transpose([interval(values) for values in curves[:, side].T])
        ax.fill_between(shares, low, high, color=colour, alpha=0.2, lw=0)
        ax.plot(shares, mean, dashes, color=colour, lw=2)


def _gain(shares: np.ndarray, curves: np.ndarray, everyone: Mapping[Any, np.ndarray]) -> str:
    """The mean area with its interval, and the number of images if others have more."""
    if not len(curves):
        return ""
    mean, low, high = interval(np.trapezoid(curves[:, 1] - curves[:, 0], shares))
    limits = f" [{number(low, 2)}, {number(high, 2)}]" if len(curves) > 1 else ""
    is_short = len(curves) < max(map(len, everyone.values()))
    return f"gain {number(mean, 2)}{limits}" + f"\non {len(curves)} images" * is_short
