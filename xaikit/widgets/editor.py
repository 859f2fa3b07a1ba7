"""Adding and removing photos, and setting their classes and boxes."""

from collections.abc import Callable
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from torch import nn

from xaikit.core.errors import UnreadableSample, XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import image_size
from xaikit.core.tables import notes_as_html
from xaikit.evaluation.batch import as_model_sees, working_copy_for
from xaikit.evaluation.explanation import predict
from xaikit.model.inputs import photo_shape
from xaikit.samples.containers import Annotation, Label, Sample, Samples
from xaikit.widgets.canvas import WHOLE, Canvas, read_photo
from xaikit.widgets.class_search import ClassSearch, class_text
from xaikit.widgets.edits import Edits
from xaikit.widgets.live import STYLE, apply_look, control, error_note, output_text

HELP = "Drag to draw a box (with Shift, inside another), or to move a box or an edge. × removes it."
LINE = "padding: 4px 12px; line-height: 24px; min-height: 24px"


class Editor(widgets.VBox):
    """`edits` holds the changes, `readings` the model's answer, and `error` the last failure."""

    @standard_modes()
    def __init__(self, model: nn.Module, samples: Samples, folder: str | Path) -> None:
        self.model = working_copy_for(model, samples)
        image_size(self.model.example)
        self.edits, self._busy = Edits(samples, folder), False
        self.error: Exception | None = None
        self.canvas: Any = None
        self.readings: dict[str, str] = {}

        self.photo = control("image", self.edits.samples.names)
        self.photo.observe(lambda _: self._act(self._open), "value")
        self.upload = widgets.FileUpload(accept="image/*", multiple=True, button_style="primary")
        self.upload.layout = {"width": "auto", "flex": "none"}
        self.upload.observe(lambda _: self._act(self._add), "value")
        actions: dict[str, Callable] = {
            "Previous": lambda: self._turn(-1),
            "Next": lambda: self._turn(1),
            "Remove photo": self._remove_photo,
            "Undo": lambda: self._open(*self.edits.undo()),
            "Start over": self._start_over,
            "Save": self._save,
            "Remove masks": self._remove_masks,
        }
        self.buttons = {text: self._button(text, action) for text, action in actions.items()}
        self.buttons["Save"].button_style = "success"
        self.classes = ClassSearch(self.model.labels, lambda x: self._act(lambda: self._name(x)))
        self.classes.layout.display = "none" if self.model.outputs.task == "regression" else None
        self.header, self.status, self.legend = (widgets.HTML() for _ in range(3))
        self.status.layout.flex = "1 1 0"
        self.stage = widgets.Box(layout={"min_height": "374px", "overflow": "hidden"})
        # An exported page cannot show the canvas. It ignores the class that hides this picture.
        self.still = widgets.Image(format="jpeg").add_class("xk-still")
        previous, following, remove, undo, start_over, save, unmask = self.buttons.values()
        history = widgets.HBox([undo, start_over, save, self.status])
        advice = widgets.HTML(f'<div style="line-height: 1.2; font-size: 14px">{HELP}</div>')
        for part in history, advice, self.classes:
            part.add_class("xk-not-exported")
        rows = [
            self.header,
            widgets.HBox([self.photo, previous, following, self.upload, remove]),
            history,
            advice,
            self.stage,
            self.still,
            self.classes,
            widgets.HBox([self.legend, unmask]),
        ]
        super().__init__(rows)
        apply_look(self)
        self._act(self._resume)
        if self.error and not isinstance(self.error, UnreadableSample):
            raise self.error  # whereas a bad first photo must not keep the others from being seen

    def show_notes(self, notes: list[str]) -> None:
        hide_still = "<style>.xk-still { display: none; }</style>"
        self.header.value = STYLE + hide_still + notes_as_html(notes)

    def save(self, folder: str | Path | None = None) -> Path:
        self._say(f"{self._save(folder)} {self._state()}")
        assert self.edits.work.saved_in
        return self.edits.work.saved_in

    def _button(self, text: str, action: Callable) -> widgets.Button:
        button = widgets.Button(description=text, layout={"width": "auto", "flex": "none"})
        button.on_click(lambda _: self._act(action))
        return button

    @standard_modes()
    def _act(self, action: Callable[[], str | None]) -> None:
        """Run the action, and show its message or its failure. Jupyter would hide that in a log."""
        if self._busy:  # the controls that an action sets start no action of their own
            return
        self._busy, self.error = True, None
        try:
            self._say(f"{action() or ''} {self._state()}")
        except Exception as error:
            self.error, self.status.value = error, error_note(error, LINE)
        finally:
            self._busy = False

    def _say(self, text: str) -> None:
        self.status.value = f'<div style="{LINE}" role="status">{escape(text.strip())}</div>'

    def _state(self) -> str:
        work = self.edits.work
        if work.saved_in:
            return f"Saved in {work.saved_in}."
        return "Not saved yet." if self.edits.changed else ""

    @property
    def _sample(self) -> Sample:
        return next(self.edits.samples[self.photo.value].items())

    def _text(self, label: Label) -> str:
        """A label as it is shown. It may be an index, or a class that the model lacks."""
        label = as_model_sees(label, self.model, self.edits.given.classes)
        found = [] if label is None else self.model.labels.find(label)
        if len(found) == 1:
            return class_text(self.model.labels, found[0])
        return "" if label is None else str(label)

    def _resume(self) -> str:
        self._open()
        count, outdated = len(self.edits.changed), ", ".join(self.edits.outdated[:5])
        kept = f"Your earlier changes to {count} photo{'s' * (count > 1)} are kept." * bool(count)
        aside = f" Those to {outdated} are set aside, since the given annotations have changed."
        return kept + aside * bool(outdated)

    def _open(self, *wanted: str) -> None:
        """Show the first of these photos that there is, or else stay with the chosen one."""
        names = self.edits.samples.names
        name = next(x for x in (*wanted, self.photo.value, names[0]) if x in names)
        with self.photo.hold_sync():
            self.photo.options, self.photo.value = names, name
        # Each photo gets a new canvas, so that a late message from the browser cannot reach it.
        old, self.canvas, self.readings, self.legend.value = self.canvas, None, {}, ""
        try:
            sample = self._sample
            if sample.fault:
                raise UnreadableSample(sample.fault)
            self.canvas = Canvas(sample, self.model, self._text)
        finally:
            self.stage.children = [self.canvas] if self.canvas else []
            self.classes.layout.visibility = None if self.canvas else "hidden"
            has_masks = self.canvas and self.canvas.masks
            self.buttons["Remove masks"].layout.display = None if has_masks else "none"
            if old:
                old.unobserve_all()
                old.close()
        self.canvas.observe(lambda _: self._on_boxes(), "bboxes")
        self.canvas.observe(lambda _: self._offer_classes(), "selected_index")
        rows = predict(self.model, Samples.of({name: replace(sample, objects=())}))
        answers = rows.itertuples(index=False)
        self.readings = {label: output_text(self.model, value) for _, label, value in answers}
        legend = ["Model: " + ", ".join(f"{k} {v}" for k, v in self.readings.items()) + "."]
        legend += ["It does not see the dark margins."] * (self.canvas.seen != WHOLE)
        legend += ["Masks are blue."] * bool(has_masks)
        self.legend.value = escape(" ".join(legend))
        self.classes.search.value = ""
        self._offer_classes()

    def _turn(self, step: int) -> None:
        self._open(self.photo.options[(self.photo.index + step) % len(self.photo.options)])

    def _add(self) -> str | None:
        value = self.upload.value
        if isinstance(value, dict):  # as in ipywidgets 7
            value = [file | {"name": name} for name, file in value.items()]
        self.upload.set_trait("value", type(self.upload.value)())  # the same file may come again
        if not self.model.has_statistics:  # tensors need none, but photos do
            photo_shape(self.model)
        good, failures = [], []
        for file in value:
            sample = self.edits.upload(file["name"], bytes(file["content"]))
            try:
                read_photo(sample, self.model)
                good.append(sample)
            except UnreadableSample as error:
                failures.append(str(error))
        added = []
        if good:
            names = self.edits.add(good)
            self._open(*names)
            added = [f"Added {', '.join(names) if len(names) < 4 else f'{len(names)} photos'}."]
        if failures:
            raise XaikitError("\n".join(added + failures))
        return "".join(added)

    def _remove_photo(self) -> str:
        name, names = self.photo.value, self.photo.options
        if len(names) == 1:
            raise XaikitError("This is the only photo. Upload another before you remove it.")
        self.edits.change({name: None})
        self._open(*names[self.photo.index + 1 :][:1], names[self.photo.index - 1])
        return f"Removed {name} from the set."

    def _remove_masks(self) -> None:
        self.canvas.masks.clear()
        self._store(self._sample.label, self.canvas.accept())
        self._open()

    def _start_over(self) -> str:
        self.edits.start_over()
        self._open()
        return "These are the samples as given. Undo brings your changes back."

    def _save(self, folder: str | Path | None = None) -> str:
        unusable = self.edits.save(folder, self._text)
        return f"{len(unusable)} cannot be read, such as {unusable[0]}." if unusable else ""

    def _on_boxes(self) -> None:
        if self.canvas.is_edited:
            self._act(lambda: self._store(self._sample.label, self.canvas.accept()))

    def _store(self, label: Label, objects: tuple[Annotation, ...]) -> None:
        self.edits.change({self.photo.value: replace(self._sample, label=label, objects=objects)})
        self._offer_classes()

    def _offer_classes(self) -> None:
        sample, box = self._sample, self.canvas.chosen
        photo = self._text(sample.label)
        likely = [photo, *(self._text(x.label) for x in sample.objects)]
        likely += [self._text(x) for x in self.readings if len(self.model.labels.find(x)) == 1]
        title, current = ("This box is", box["label"]) if box else ("The photo is", photo)
        self.classes.show(title, current, list(dict.fromkeys(filter(None, likely))))

    def _name(self, text: str) -> None:
        """Give the class to the chosen box, or else to the photo.

        The photo follows its box if it has no class, or if that was its last box of its class.
        """
        sample, box = self._sample, self.canvas.chosen
        label, photo = sample.label, self._text(sample.label)
        self.canvas.relabel_chosen(text)
        is_edited, objects = self.canvas.is_edited, self.canvas.accept()
        is_left = photo in [self._text(item.label) for item in objects]
        if not box or (text and (not photo or (box["label"] == photo and not is_left))):
            label = self.canvas.label_for(text)
        self.canvas.label_new_boxes(label)
        self.classes.search.value = ""
        if is_edited or label != sample.label:
            self._store(label, objects)
