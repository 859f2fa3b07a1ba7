"""`compare`: heatmaps of one image side by side, each above its scores."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import nn

from xaikit.core.errors import NotApplicable
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import image_size
from xaikit.core.notes import collecting_notes
from xaikit.core.tables import ARROWS
from xaikit.evaluation.batch import as_samples
from xaikit.evaluation.explanation import Explanation
from xaikit.evaluation.plan import make_plan
from xaikit.evaluation.registry import resolve_all
from xaikit.figures import WIDTH, caption, draw_heatmap, draw_image, hide_empty, panels, wrap
from xaikit.summary import number
from xaikit.widgets.live import Live, by_label, control, panel_title

PER_ROW = 4


def compare(
    models: nn.Module | Mapping[str, nn.Module],
    samples: Any,
    explainers: Any = ("grad_cam", "saliency", "center"),
    metrics: Any = ("pixel_energy", "rank_accuracy", "sparseness"),
    target: Any = None,
) -> "Comparison":
    """Heatmaps side by side, each above its scores, for an image chosen from a dropdown.

    One model gets a panel per explainer. A dict of named models gets a panel per model, and a
    dropdown for the explainer. `target` is as in `explain`; a prediction is the first model's.

    The widget works on the models as they are now. Call it again after changing their weights.
    """
    return Comparison(models, as_samples(samples), explainers, metrics, target)


class Comparison(Live):
    """`scores` holds the numbers on show, by panel and metric. Going back costs nothing."""

    @standard_modes()
    def __init__(
        self, models: Any, samples: Any, explainers: Any, metrics: Any, target: Any
    ) -> None:
        self.samples = samples
        # A plan needs a metric, while a comparison may do without.
        self.plan = make_plan(models, samples, explainers, "iou", target=target, controls=False)
        self.metrics = resolve_all(metrics, "metric")
        self.scores: dict[str, dict[str, float]] = {}
        self._view = lru_cache(256)(self._compute_view)

        self.offered = by_label(self.plan.explainers)
        controls = {"image": control("image", samples.names)}
        if isinstance(models, Mapping):
            controls["explainer"] = control("explainer", list(self.offered))
        super().__init__(self._draw, controls)

    def _draw(self, image: str, explainer: str | None = None) -> Image.Image:
        picture, self.scores, notes = self._view(image, explainer)
        self.show_notes(notes)
        return picture

    @standard_modes()
    def _compute_view(self, image: str, explainer: str | None) -> tuple[Image.Image, dict, list]:
        methods = self.plan.explainers if explainer is None else [self.offered[explainer]]
        titles = iter(self.offered if explainer is None else self.plan.models)
        batch = self.plan.read(self.samples[image])
        shown, scores = {}, {}
        with collecting_notes() as notes:
            for model in self.plan.models:
                for found in self.plan.explain(batch, model, methods):
                    title, results = next(titles), self.plan.measure(found, model, self.metrics)
                    shown[title] = found
                    scores[title] = {
                        metric.name: math.nan if isinstance(x, NotApplicable) else float(x[0])
                        for metric, x in zip(self.metrics, results, strict=True)
                    }
        return self._picture(shown, scores), scores, notes

    def _picture(self, shown: dict[str, Any], scores: dict) -> Image.Image:
        """Each row starts with the photo, above the names of the metrics."""
        first = next((x for x in shown.values() if isinstance(x, Explanation)), None)
        if first is None:  # none of them applies
            raise next(iter(shown.values()))
        height, width = image_size(first.images)
        rows, columns = wrap(len(shown), PER_ROW)
        columns += 1
        tested = [x for x in shown.values() if isinstance(x, Explanation)]
        is_shared = all(x.captions == first.captions for x in tested if not x.explainer.is_control)
        titles = {title: panel_title(title, x, not is_shared) for title, x in shown.items()}
        lines = max(title.count("\n") for title in titles.values()) + len(self.metrics)
        side, text = min(2.7, WIDTH / columns), 0.45 + 0.22 * lines
        figure, axes = panels(
            rows, columns, side * height / width + text, side * columns, squeeze=False
        )
        names = "\n".join(m.label + ARROWS.get(m.better or "", "") for m in self.metrics)
        for ax in axes[:, 0]:
            draw_image(ax, first.images[0], first.masks[0])
            caption(ax, first.captions[0] if is_shared else first.classes[0], 20)
            ax.set_xlabel(names, fontsize=12, parse_math=False)
        for ax, (title, explanation) in zip(axes[:, 1:].flat, shown.items(), strict=False):
            if isinstance(explanation, NotApplicable):
                draw_heatmap(ax, torch.full((height, width), torch.nan))
            else:
                draw_heatmap(ax, explanation.heatmap()[0], explanation.masks[0])
            caption(ax, titles[title], 22)
            lacks_mask = isinstance(explanation, Explanation) and not explanation.masks.any()
            texts = [
                "no mask" if lacks_mask and "mask" in m.inputs else number(scores[title][m.name])
                for m in self.metrics
            ]
            ax.set_xlabel("\n".join(texts), fontsize=12, weight=700)
        hide_empty(figure)
        return figure.picture()
