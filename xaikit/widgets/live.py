"""Controls over one picture of fixed size, which is swapped whenever a control moves."""

import base64
import inspect
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets
from PIL import Image, ImageOps

from xaikit.core.errors import XaikitError
from xaikit.figures import DPI, SCREEN, Figure, encode, still
from xaikit.summary import number

# The busy note fades in late, so that quick redraws do not make it flicker.
STYLE = """<style>
.xk { --jp-widgets-font-size: 16px; --jp-widgets-inline-height: 32px; font-size: 16px; }
.xk .widget-label, .xk .widget-readout, .xk select, .xk label { font-size: 16px !important; }
.xk .widget-inline-hbox { margin: 2px 18px 2px 0; }
.xk-note { height: 1.7em; line-height: 1.7; overflow: auto; }
.xk-busy { opacity: 0; animation: xk-appear .1s .25s forwards; color: #0072B2; font-weight: 600; }
@keyframes xk-appear { to { opacity: 1; } }
.xk-error { position: absolute; z-index: 2; padding: 12px 16px; line-height: 1.4; color: #222;
  background: #fff4ec; border-left: 6px solid #D55E00; white-space: pre-wrap; }
.xk-status, .xk-status * { overflow: visible !important; }
.xk-tiles { display: flex; gap: 8px; text-align: center; line-height: 1.3; }
.xk-tiles div { flex: 1 1 0; min-width: 0; padding: 6px 2px; border-radius: 6px; font-size: 15px;
  white-space: nowrap; overflow: hidden; background: rgba(128, 128, 128, .12); }
.xk-tiles b { display: block; font-size: 26px; font-variant-numeric: tabular-nums; }
</style>"""
BUSY = '<div class="xk-note xk-busy" role="status">Working…</div>'
IDLE = '<div class="xk-note"></div>'


class Live(widgets.VBox):
    """`draw(**values)` returns a figure or a PIL image, or that and a dict of numbers to show.

    `controls` holds the controls by name, `readings` the numbers, and `error` the last failure.
    """

    def __init__(
        self,
        draw: Callable,
        controls: Mapping[str, widgets.Widget],
        rows: Sequence[Sequence[widgets.Widget]] | None = None,
    ) -> None:
        self.draw, self.controls = draw, dict(controls)
        self.error: Exception | None = None
        self.readings: dict[str, str] = {}
        self.paused = False  # set while several controls change as one
        self.frame: Image.Image | None = None
        self.status = widgets.HTML(IDLE).add_class("xk-status")
        self.picture = widgets.Image(format="jpeg", layout={"width": "100%", "margin": "0"})
        self.tiles = widgets.HTML()
        bars = [
            widgets.HBox(list(row), layout={"flex_flow": "row wrap", "min_height": "36px"})
            for row in rows or [list(controls.values())]
        ]
        super().__init__([widgets.HTML(STYLE), *bars, self.status, self.picture, self.tiles])
        self.add_class("xk").add_class("tex2jax_ignore").add_class("mathjax_ignore")
        for control in self.controls.values():
            control.observe(self.refresh, "value")
        self.refresh()
        if self.error:
            raise self.error

    def refresh(self, change: Any = None) -> None:
        """Redraw. A failure is shown over the last good picture, where the user is looking."""
        if self.paused:
            return
        self.status.value, status = BUSY, IDLE
        try:
            result = self.draw(**{name: control.value for name, control in self.controls.items()})
            self._present(*result if isinstance(result, tuple) else (result, {}))
            self.error = None
        except Exception as error:
            self.error = error
            text = str(error) if isinstance(error, XaikitError) else repr(error)
            status = f'<div class="xk-error" role="alert">{escape(text)}</div>{IDLE}'
        finally:
            self.status.value = status
            self.picture.layout.visibility = "hidden" if self.error else None
            self.tiles.layout.visibility = self.picture.layout.visibility

    def _present(self, drawing: Figure | Image.Image, readings: Mapping[str, Any]) -> None:
        frame = drawing.picture() if isinstance(drawing, Figure) else drawing
        if self.frame is None:
            self.picture.width, self.picture.height = map(str, frame.size)
            self.picture.layout.height = "auto"
            self.layout.max_width = f"{frame.width * SCREEN // DPI}px"
        elif frame.size != self.frame.size:
            frame = ImageOps.pad(frame, self.frame.size, color="white")
        self.frame, self.picture.value = frame, encode(frame, "jpeg")
        self.readings = {name: _text(value) for name, value in readings.items()}
        tiles = (f"<div>{escape(k)}<b>{escape(v)}</b></div>" for k, v in self.readings.items())
        self.tiles.value = f'<div class="xk-tiles">{"".join(tiles)}</div>' if readings else ""

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict, dict]:
        """The widget, and a still picture for wherever no kernel runs."""
        assert self.frame is not None
        data, metadata = still(self.frame)
        if self.readings:
            source = base64.b64encode(self.picture.value).decode()
            data["text/html"] = (
                f'{STYLE}<div style="max-width: {self.layout.max_width}"><img alt="Still picture '
                f'of a widget" style="width: 100%" src="data:image/jpeg;base64,{source}">'
                f"{self.tiles.value}</div>"
            )
        return super()._repr_mimebundle_(**options) | data | {"text/plain": "<live>"}, metadata


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else number(float(value), digits=2)


def control(name: str, choices: Any, value: Any = None) -> widgets.Widget:
    """A slider for (low, high, step), a checkbox for a bool, a dropdown for a list or a dict."""
    if isinstance(choices, widgets.Widget):
        return choices
    look = {"description": name.replace("_", " "), "style": {"description_width": "initial"}}
    if isinstance(choices, bool):
        return widgets.Checkbox(choices, indent=False, layout={"width": "auto"}, **look)
    if isinstance(choices, tuple):
        low, high, step = choices
        kind = widgets.IntSlider if isinstance(step, int) else widgets.FloatSlider
        start = low if value is None else value
        return kind(start, min=low, max=high, step=step, layout={"width": "330px"}, **look)
    options = list(choices.items()) if isinstance(choices, Mapping) else list(choices)
    chosen = {} if value is None else {"value": value}
    return widgets.Dropdown(options=options, layout={"width": "290px"}, **chosen, **look)


def live(draw: Callable, **choices: Any) -> Live:
    """A widget that calls `draw` with the controls' values, and shows the figure it returns.

    Each keyword makes a control: a slider from (low, high, step), a checkbox from a bool, a
    dropdown from a list or a dict. It starts at that parameter's default. `draw` may also return
    (figure, {"name": number}).
    """
    parameters = inspect.signature(draw).parameters
    starts = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return Live(draw, {name: control(name, c, starts.get(name)) for name, c in choices.items()})
