"""What a widget shows for each setting of its controls, computed ahead for a page with no kernel.

This runs in the notebook's kernel. `templates/frames.js` plays the result back.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

import ipywidgets as widgets
from PIL import Image

from xaikit.core.errors import XaikitError
from xaikit.course.outputs import webp
from xaikit.widgets.live import Live

TILE = 128  # pixels. A control changes only part of a picture, and equal tiles are stored once.
MOST_STOPS = 100
SLIDERS = widgets.IntSlider | widgets.FloatSlider | widgets.SelectionSlider
SELECTIONS = (
    widgets.Dropdown | widgets.SelectionSlider | widgets.RadioButtons | widgets.ToggleButtons
)
HIDDEN = widgets.HTML | widgets.Label | widgets.Password


def write_frames(keys: list[str], file: str, seconds: float, size: float) -> None:
    """Record the widgets with these model ids, in so many seconds each and bytes in all."""
    find = widgets.widget_serialization["from_json"]
    shown = {key: find(f"IPY_MODEL_{key}", None) for key in keys}
    lives = {key: widget for key, widget in shown.items() if isinstance(widget, Live)}
    recordings = {}
    for done, (key, live) in enumerate(lives.items()):
        recordings[key] = record(live, seconds, size / (len(lives) - done))
        size -= len(json.dumps(recordings[key]))
    Path(file).write_text(json.dumps(recordings))


def record(live: Live, seconds: float, size: float) -> dict[str, Any]:
    """Every combination of as many values as time and size allow. The controls take turns."""
    axes = axes_of(live)
    recorder, deadline = Recorder(live, axes), monotonic() + seconds
    with live.picture.hold_sync():  # nobody is watching
        recorder.take(tuple(axis.kept[0] for axis in axes))
        while growing := [axis for axis in axes if axis.waiting]:
            axis = min(growing, key=lambda x: len(x.kept))
            stop = axis.next_stop()
            for state in product(*([stop] if x is axis else x.kept for x in axes)):
                recorder.take(state)
                if recorder.size > size or monotonic() > deadline:
                    return recorder.result()
            axis.kept.append(stop)
            axis.waiting.remove(stop)
    return recorder.result()


@dataclass
class Axis:
    """A control, and its stops: the values of a slider or a checkbox, or the indexes of a list."""

    name: str
    control: Any
    kept: list[Any]
    waiting: list[Any]
    labels: dict[Any, str] = field(default_factory=dict)

    def next_stop(self) -> Any:
        """A slider's is the farthest from those that it has, so that it spans its range early."""
        if isinstance(self.control, SLIDERS):
            return max(self.waiting, key=lambda x: min(abs(x - stop) for stop in self.kept))
        return self.waiting[0]


def axes_of(live: Live) -> list[Axis]:
    """The controls that are to move on a page."""
    axes, on_show = [], list(_controls_in(live))
    for name, control in live.controls.items():
        if control not in on_show or control.disabled:
            continue
        stops = _stops(control)
        if name in live.export_values:
            stops = [_stop_at(control, value) for value in live.export_values[name]]
        start = control.index if isinstance(control, SELECTIONS) else control.value
        if start is not None and (others := [stop for stop in stops if stop != start]):
            axes.append(Axis(name, control, [start], list(dict.fromkeys(others))))
    return axes


def _stops(control: Any) -> list[Any]:
    if isinstance(control, SELECTIONS):
        return list(range(len(control.options)))
    if isinstance(control, SLIDERS):
        step = control.step or (control.max - control.min) / MOST_STOPS
        steps = int((control.max - control.min) / step + 1e-9)
        numbers = [*range(0, steps, steps // MOST_STOPS + 1), steps]
        return [round(control.min + number * step, 10) for number in numbers]
    return [False, True] if isinstance(control.value, bool) else []


def _stop_at(control: Any, value: Any) -> Any:
    if isinstance(control, SELECTIONS):
        options = control.options
        for index, option in enumerate(
            options.items() if isinstance(options, Mapping) else options
        ):
            if value in (option if isinstance(option, tuple) else [option]):
                return index
    elif isinstance(control, SLIDERS):
        if control.min <= value <= control.max:
            return type(control.value)(value)
    elif value in _stops(control):
        return value
    raise XaikitError(f"The control {control.description!r} cannot be exported at {value!r}.")


def _controls_in(widget: Any) -> Iterator[Any]:
    if widget.layout.display == "none":
        return
    if hasattr(widget, "disabled") and hasattr(widget, "value") and not isinstance(widget, HIDDEN):
        yield widget
    for child in getattr(widget, "children", ()):
        yield from _controls_in(child)


def _label(control: Any) -> str:
    if isinstance(control, SELECTIONS):
        return str(control.label)
    if isinstance(control.value, bool):
        return "on" if control.value else "off"
    return f"{control.value:g}" if isinstance(control.value, float) else str(control.value)


class Recorder:
    """The frames so far. Each lists its tiles and texts by their numbers in `pieces`."""

    def __init__(self, live: Live, axes: list[Axis]) -> None:
        self.live, self.axes, self.size = live, axes, 0
        self.frames: dict[tuple, list[int]] = {}
        self.pieces: list[Any] = []
        self._numbers: dict[int, int] = {}

    def take(self, state: tuple) -> None:
        live, stops = self.live, list(zip(self.axes, state, strict=True))

        def move() -> None:
            for axis, stop in stops:
                trait = "index" if isinstance(axis.control, SELECTIONS) else "value"
                if getattr(axis.control, trait) != stop:
                    setattr(axis.control, trait, stop)
                    if action := live.actions.get(axis.name):
                        action()

        live.refresh(move)
        for axis, stop in stops:
            axis.labels[stop] = _label(axis.control)
        # The other controls may follow these, as the classes on offer follow the image.
        moving = [axis.control for axis in self.axes]
        fixed = tuple((x.description, _label(x)) for x in _controls_in(live) if x not in moving)
        texts = [fixed, live.header.value, live.status.value, live.tiles.value]
        numbers = [self._number(piece) for piece in [*texts, *self._tiles()]]
        self.frames[state] = numbers
        self.size += len(str([state, numbers]))

    def _tiles(self) -> Iterator[Image.Image]:
        picture: Any = self.live.frame
        for top, left in product(range(0, picture.height, TILE), range(0, picture.width, TILE)):
            right, bottom = min(left + TILE, picture.width), min(top + TILE, picture.height)
            yield picture.crop((left, top, right, bottom))

    def _number(self, piece: Any) -> int:
        is_tile = isinstance(piece, Image.Image)
        key = hash((piece.size, piece.tobytes()) if is_tile else piece)
        if key not in self._numbers:
            self._numbers[key] = len(self.pieces)
            self.pieces.append(webp(piece, quality=75) if is_tile else piece)
            self.size += len(json.dumps(self.pieces[-1])) + 2
        return self._numbers[key]

    def result(self) -> dict[str, Any]:
        """Frames are in row-major order. A control that got no second value counts as fixed."""
        stops = [sorted(axis.kept) for axis in self.axes]
        frames = [self.frames[state] for state in product(*stops)]
        controls = [
            {
                "name": axis.control.description or axis.name,
                "kind": _kind(axis.control),
                "labels": [axis.labels[stop] for stop in kept],
                "start": kept.index(axis.kept[0]),
                "missing": len(axis.waiting),
            }
            for axis, kept in zip(self.axes, stops, strict=True)
        ]
        picture: Any = self.live.frame
        return {
            "controls": controls,
            "frames": frames,
            "pieces": self.pieces[: max(map(max, frames)) + 1],
            "size": picture.size,
            "tile": TILE,
        }


def _kind(control: Any) -> str:
    if isinstance(control, SLIDERS):
        return "range"
    return "select" if isinstance(control, SELECTIONS) else "checkbox"
