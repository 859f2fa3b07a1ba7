"""`workbench`: your own photos and boxes, their explanations, and the images behind a score."""

import base64
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd
from PIL import Image
from torch import nn

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.tables import notes_as_html
from xaikit.evaluation.accuracy import AccuracyCheck, near_chance_notes
from xaikit.evaluation.batch import as_samples
from xaikit.evaluation.plan import make_plan
from xaikit.figures import caption, encode, panels, shortened
from xaikit.plots import needs_mask, show_scored
from xaikit.samples.containers import Label, Samples
from xaikit.samples.loading import load_samples
from xaikit.summary import number
from xaikit.widgets.advisor import Advisor
from xaikit.widgets.compare import compare
from xaikit.widgets.editor import Editor
from xaikit.widgets.explore import explore
from xaikit.widgets.live import BUSY, STYLE, WIDGET_VIEW, Live, apply_look, control, error_note

SHOWN = 5  # images at one end of a ranking


def workbench(
    model: nn.Module,
    samples: Any = None,
    explainers: Any = ("grad_cam", "saliency"),
    target: Label = None,
    *,
    folder: str | Path = "my-photos",
) -> "Workbench":
    """Tabs to add photos and draw their boxes, explore them, compare explainers, and choose one.

    samples: those to start with, by default the bundled photos. Their files are never changed.
    explainers: those to compare. The explorer offers all, and `recommend` races all.
    target: the class to compare them on, or "prediction". By default each image's label,
        and for `recommend` its own default, the prediction.
    folder: where Save writes. It takes a number if its name is taken.

    With the same photos and folder, it carries on from your earlier changes: those made in this
    kernel, or else those saved last.
    """
    try:
        samples = load_samples() if samples is None else as_samples(samples)
        return Workbench(model, Editor(model, samples, folder), explainers, target)
    except XaikitError as error:
        # Jupyter shows these lines in place of the traceback.
        vars(error)["_render_traceback_"] = partial(list, [str(error)])
        raise


class Workbench(widgets.Tab):
    def __init__(self, model: nn.Module, editor: Editor, explainers: Any, target: Label) -> None:
        self.model, self.editor, self.explainers, self.target = model, editor, explainers, target
        self._built: dict[int, tuple] = {}
        self.advisor = Advisor(model, editor.edits, target)
        super().__init__([editor, widgets.VBox(), widgets.VBox(), self.advisor], selected_index=0)
        for index, title in enumerate(["Photos and boxes", "Explore", "Compare", "Recommend"]):
            self.set_title(index, title)
        self.observe(self._open, "selected_index")
        self._notes = lru_cache(1)(self._check_accuracy)
        editor.show_notes(self._notes(editor.edits.work.version))

    @property
    def samples(self) -> Samples:
        """The samples as they are now, with the added photos and the changed boxes."""
        return self.editor.edits.samples

    def save(self, folder: str | Path | None = None) -> Path:
        """Write the whole set to a new folder, which `load_samples` opens."""
        return self.editor.save(folder)

    def best_and_worst(self, scores: pd.DataFrame) -> Live:
        """The images at either end of a score, out of `evaluate`'s for these samples."""
        return Extremes(self.model, self.samples, self.explainers, scores)

    def _check_accuracy(self, version: int) -> list[str]:
        """The note on a model that is near chance, for this version of the photos and labels."""
        samples, model = self.samples, self.editor.model
        check = AccuracyCheck({model.name: model}, samples, list(samples.all_labels()))
        return near_chance_notes(check.measure())

    def _open(self, change: Any) -> None:
        """A tab starts at the photo in hand. It is built anew only if something has changed."""
        tab, name = self.selected_index, self.editor.photo.value
        version = self.editor.edits.work.version
        self.advisor.note_changes()
        if tab not in (1, 2) or self._built.get(tab) == (name, version):
            return
        page, samples = self.children[tab], self.samples
        samples = samples[sorted(range(len(samples)), key=lambda i: samples.names[i] != name)]
        page.children = [widgets.HTML(STYLE + BUSY)]
        try:
            notes = self._notes(version)
            self.editor.show_notes(notes)
            above = [apply_look(widgets.HTML(notes_as_html(notes)))] if notes else []
            if tab == 1:
                view: Live = explore(self.model, samples)
            else:
                view = compare(self.model, samples, self.explainers, target=self.target)
            page.children = [*above, view]
            self._built[tab] = (name, version)
        except Exception as error:  # Jupyter would hide it in its log
            page.children = [apply_look(widgets.HTML(STYLE + error_note(error)))]
            self._built.pop(tab, None)

    _ipython_display_ = None  # with ipywidgets 7, Jupyter would call this in place of the next

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict, dict]:
        """The widget, and the photo in hand for wherever no kernel runs."""
        editor, html = self.editor, self.editor.header.value
        if editor.canvas:
            editor.still.value = encode(editor.canvas.still(), "jpeg")
            source = f"data:image/jpeg;base64,{base64.b64encode(editor.still.value).decode()}"
            html += f'<img alt="The photo in the workbench" src="{source}">'
        return {WIDGET_VIEW: self.get_view_spec(), "text/html": html, "text/plain": "<bench>"}, {}


class Extremes(Live):
    """`shown` holds the scores of the images on show, by name."""

    @standard_modes()
    def __init__(
        self, model: nn.Module, samples: Samples, explainers: Any, scores: pd.DataFrame
    ) -> None:
        settings = scores.attrs.get("settings", {})
        if len(settings.get("models", ())) != 1 or settings["target"] == "per image":
            raise XaikitError("Give the scores of one model, made with one `target` or none.")
        target = None if settings["target"] == "label" else settings["target"]
        options = {"target": target, "sign": settings["sign"]}
        if settings.get("against") != "per image":
            options["against"] = settings.get("against")
        self.plan = make_plan(model, samples, explainers, "iou", **options)
        (ours,) = self.plan.settings()["models"].values()
        (scored,) = settings["models"].values()
        for name, used in scored["explainers"].items():
            if ours["explainers"].get(name) != used:
                raise XaikitError(f"Give the workbench {name} too, with the settings as scored.")
        self.methods = {method.name: method for method in self.plan.explainers}
        self.samples, self.directions = samples, settings["directions"]
        self.scores = pd.DataFrame(dict(scores.items()))  # pandas would copy attrs at every step
        self._view = lru_cache(64)(self._compute_view)
        controls = {
            "explainer": control("explainer", list(scored["explainers"])),
            "metric": control("metric", list(self.directions)),
            "end": control("show", ["worst", "best"]),
        }
        super().__init__(self._draw, controls)
        self.show_notes(scores.attrs.get("notes", []))

    def _draw(self, explainer: str, metric: str, end: str) -> tuple:
        picture, self.shown, readings = self._view(explainer, metric, end)
        return picture, readings

    @standard_modes()
    def _compute_view(
        self, explainer: str, metric: str, end: str
    ) -> tuple[Image.Image, dict, dict]:
        rows = self.scores[(self.scores.explainer == explainer) & (self.scores.metric == metric)]
        values, better = rows.set_index("image")["value"].dropna(), self.directions[metric]
        rising = (better == "lower") == (end == "best")
        shown = values.sort_values(ascending=rising, kind="stable")[:SHOWN].to_dict()
        if shown:
            batch, (model,) = self.plan.read(self.samples[list(shown)]), self.plan.models
            (e,) = self.plan.explain(batch, model, [self.methods[explainer]])
            if isinstance(e, NotApplicable):
                raise e
            figure = show_scored(e, list(shown.values()), SHOWN, self.plan.sign)
            for ax, name, label in zip(figure.axes, shown, e.captions, strict=False):
                caption(ax, f"{shortened(name, 18)}\n{label}", 18)
        else:
            figure, ax = panels(height=4.1)
            ax.set_axis_off()
            ax.text(0.5, 0.5, self._why_none(metric), ha="center", size=14, parse_math=False)
        readings = {"Mean": number(values.mean()), "Better is": better or "not declared"}
        counts = {"Images": len(values), "Undefined": len(rows) - len(values)}
        return figure.picture(), shown, readings | counts

    def _why_none(self, metric: str) -> str:
        has_scores = self.scores["value"][self.scores.metric == metric].notna().any()
        if needs_mask(metric) and not has_scores:
            return f"{metric} needs a box or a mask of the explained class,\nand no image has one."
        return f"{metric} is undefined on every image for this explainer."
