"""Controls over one picture of fixed size, which is swapped whenever a control moves."""

import base64
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from numbers import Integral, Real
from typing import Any, Self

import ipywidgets as widgets
from PIL import Image, ImageOps

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.methods import Method
from xaikit.core.tables import notes_as_html
from xaikit.evaluation.explanation import Explanation
from xaikit.figures import DPI, SCREEN, Figure, encode, still
from xaikit.model.working import WorkingCopy
from xaikit.summary import number

STYLE = f"<style>{files(__package__).joinpath('live.css').read_text('utf-8')}</style>"
BUSY = '<div class="xk-note xk-busy" role="status">Working…</div>'
IDLE = '<div class="xk-note"></div>'
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Live(widgets.VBox):
    """`draw(**values)` returns a figure or a PIL image, or that and a dict of numbers to show.

    `controls` holds the controls by name, `readings` the numbers, and `error` the last failure.
    `actions` says, by a control's name, what to do before drawing when that control moves.
    """

    def __init__(
        self,
        draw: Callable,
        controls: Mapping[str, widgets.Widget],
        rows: Sequence[Sequence[widgets.Widget]] | None = None,
        actions: Mapping[str, Callable] | None = None,
    ) -> None:
        self.draw, self.controls = draw, dict(controls)
        self.actions = dict(actions or {})
        self.export_values: dict[str, list] = {}
        self.error: Exception | None = None
        self.readings: dict[str, str] = {}
        self._busy = False
        self.frame: Image.Image | None = None
        self.status = widgets.HTML(IDLE).add_class("xk-status")
        self.picture = widgets.Image(format="jpeg", layout={"width": "100%", "margin": "0"})
        self.tiles = widgets.HTML()
        bars = [
            widgets.HBox(list(row), layout={"flex_flow": "row wrap", "min_height": "36px"})
            for row in rows or [list(controls.values())]
        ]
        self.header = widgets.HTML(STYLE)
        super().__init__([self.header, *bars, self.status, self.picture, self.tiles])
        apply_look(self)
        for name, control in self.controls.items():
            self.watch(control, self.actions.get(name))
        self.refresh()
        if self.error:
            raise self.error

    def limit_export(self, **values: Iterable) -> Self:
        """On exported pages, give these controls only these values besides their present one."""
        for name, chosen in values.items():
            if name not in self.controls:
                raise XaikitError(unknown("control", name, self.controls))
            self.export_values[name] = list(chosen)
        return self

    def show_notes(self, notes: Sequence[str]) -> None:
        """Put these sentences above the controls, in place of any earlier ones."""
        self.header.value = STYLE + notes_as_html(notes)

    def watch(self, control: widgets.Widget, action: Callable | None = None) -> None:
        control.observe(lambda change: self.refresh(action), "value")

    def refresh(self, action: Callable | None = None) -> None:
        """Run the action, if any, and redraw. A failure is shown in place of the picture."""
        if self._busy:  # the controls that an action sets start no refresh of their own
            return
        self._busy = True
        self.status.value, status = BUSY, IDLE
        try:
            if action:
                action()
            result = self.draw(**{name: control.value for name, control in self.controls.items()})
            self._present(*result if isinstance(result, tuple) else (result, {}))
            self.error = None
        except Exception as error:
            self.error, status = error, error_note(error, "position: absolute") + IDLE
        finally:
            self._busy = False
            self.status.value = status
            self.picture.layout.visibility = "hidden" if self.error else None
            self.tiles.layout.visibility = self.picture.layout.visibility

    def _present(self, drawing: Figure | Image.Image, readings: Mapping[str, Any]) -> None:
        frame = drawing.picture() if isinstance(drawing, Figure) else drawing
        if not isinstance(frame, Image.Image):
            raise XaikitError(
                "draw must return a PIL image or a figure of the kit's, not "
                f"{type(frame).__name__}. Use xaikit.figures.panels in place of plt.subplots."
            )
        if self.frame is None:
            self.picture.width, self.picture.height = map(str, frame.size)
            self.picture.layout.height = "auto"
            self.layout.max_width = f"{frame.width * SCREEN // DPI}px"
        elif frame.size != self.frame.size:
            frame = ImageOps.pad(frame, self.frame.size, color="white")
        self.frame, self.picture.value = frame, encode(frame, "jpeg")
        self.readings = {str(name): _text(value) for name, value in readings.items()}
        tiles = (f"<div>{escape(k)}<b>{escape(v)}</b></div>" for k, v in self.readings.items())
        self.tiles.value = f'<div class="xk-tiles">{"".join(tiles)}</div>' if readings else ""

    _ipython_display_ = None  # with ipywidgets 7, Jupyter would call this in place of the next

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict, dict]:
        """The widget, and a still picture for wherever no kernel runs."""
        assert self.frame is not None
        data, metadata = still(self.frame)
        if self.readings or self.header.value != STYLE:
            source = base64.b64encode(self.picture.value).decode()
            data["text/html"] = (
                f'{self.header.value}<div style="max-width: {self.layout.max_width}"><img alt="'
                f'Still picture of a widget" style="width: 100%" src="data:image/jpeg;base64,'
                f'{source}">{self.tiles.value}</div>'
            )
        return data | {WIDGET_VIEW: self.get_view_spec(), "text/plain": "<live>"}, metadata


def apply_look(widget: widgets.Widget) -> widgets.Widget:
    """Let `STYLE` apply to it, and keep Jupyter from reading a $ in a name as a formula."""
    return widget.add_class("xk").add_class("tex2jax_ignore").add_class("mathjax_ignore")


def error_note(error: Exception, style: str = "") -> str:
    text = escape(str(error) if isinstance(error, XaikitError) else repr(error))
    return f'<div class="xk-error" style="{style}" role="alert">{text}</div>'


def by_label(methods: Sequence[Method]) -> dict[str, Method]:
    """The methods under their labels, or under their names where labels repeat."""
    labels = [method.label for method in methods]
    return {m.label if labels.count(m.label) == 1 else m.name: m for m in methods}


def panel_title(title: str, explanation: Any, with_contrast: bool = True) -> str:
    """The title, with any settings in it and any contrast on lines of their own."""
    if not isinstance(explanation, Explanation):
        return title
    method = explanation.explainer
    if title.startswith(f"{getattr(method.function, '__name__', '')}("):
        settings = title.partition("(")[2].removesuffix(")")
        title = f"{method.label}\n{settings}" if method.label != title else title
    is_named = with_contrast and explanation.against is not None
    return f"{title}\n{explanation.captions[0]}" if is_named else title


def output_text(model: WorkingCopy, value: float) -> str:
    """A probability in percent, or a regressor's value as it is."""
    return number(value) if model.outputs.task == "regression" else f"{value:.0%}"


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
        if len(choices) != 3 or not all(isinstance(x, Real) for x in choices):
            raise XaikitError(f"Give {name} as (low, high, step), or its choices in a list.")
        low, high, step = choices
        is_whole = isinstance(step, Integral) and low == int(low)
        kind = widgets.IntSlider if is_whole else widgets.FloatSlider
        start = low if value is None else value
        return kind(start, min=low, max=high, step=step, layout={"width": "330px"}, **look)
    options = list(choices.items()) if isinstance(choices, Mapping) else list(choices)
    chosen = {} if value is None else {"value": value}
    return widgets.Dropdown(options=options, layout={"width": "290px"}, **chosen, **look)


def live(draw: Callable, **choices: Any) -> Live:
    """A widget that calls `draw` with the controls' values, and shows the figure it returns.

    Each keyword makes a control: a slider from (low, high, step), a checkbox from a bool, a
    dropdown from a list or a dict. A slider or a dropdown starts at that parameter's default.
    `draw` may also return (figure, {"name": number}).
    """
    parameters = inspect.signature(draw).parameters
    starts = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return Live(draw, {name: control(name, c, starts.get(name)) for name, c in choices.items()})
