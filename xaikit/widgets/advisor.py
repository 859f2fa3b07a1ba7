"""The workbench's tab that asks `recommend` which explainer to trust."""

from html import escape
from typing import Any

import ipywidgets as widgets
from torch import nn

from xaikit.analysis.recommendation import recommend
from xaikit.analysis.verdict import Recommendation
from xaikit.samples.containers import Label
from xaikit.widgets.edits import Edits
from xaikit.widgets.live import STYLE, apply_look, control, error_note

ABOUT = "Races the kit's explainers on your photos, as xk.recommend(model, bench.samples) does."
OUTDATED = "The photos or their boxes have changed since this verdict."
TIMES = {"30 seconds": 30, "2 minutes": 120, "10 minutes": 600}


class Advisor(widgets.VBox):
    """`choice` holds the last verdict."""

    def __init__(self, model: nn.Module, edits: Edits, target: Label) -> None:
        self.model, self.edits = model, edits
        self.options: dict[str, Any] = {} if target is None else {"target": target}
        self.choice: Recommendation | None = None
        self._version: int | None = None  # of the samples that were judged
        self.seconds = control("at most", TIMES, 120)
        self.start = widgets.Button(description="Recommend", button_style="primary")
        self.start.on_click(lambda _: self._run())
        self.status, self.verdict = widgets.HTML(ABOUT), widgets.HTML()
        bar = widgets.HBox([self.seconds, self.start])
        super().__init__([widgets.HTML(STYLE), bar, self.status, self.verdict])
        apply_look(self)

    def note_changes(self) -> None:
        if self.choice is not None:
            is_current = self._version == self.edits.work.version
            self.status.value = ABOUT if is_current else f"<b>{OUTDATED}</b>"

    def _run(self) -> None:
        self.start.disabled, self.choice, self.verdict.value = True, None, ""
        self._version, samples = self.edits.work.version, self.edits.samples
        try:
            seconds = self.seconds.value
            self.choice = recommend(
                self.model, samples, seconds, progress=self._say, **self.options
            )
            self.verdict.value = self.choice._repr_html_()
            self.note_changes()
        except Exception as error:  # Jupyter would hide it in its log
            self.status.value = error_note(error)
        finally:
            self.start.disabled = False

    def _say(self, news: str) -> None:
        self.status.value = f'<div role="status">{escape(news)}…</div>'
