"""Uploading photos, and setting their labels and boxes with sliders."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from xaikit.core.errors import UnreadableSample, XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import image_size
from xaikit.evaluation.batch import as_model_sees, working_copy_for
from xaikit.evaluation.explanation import predict
from xaikit.figures import ORANGE, SKY, encode
from xaikit.samples.containers import Annotation, Box, Sample, Samples
from xaikit.samples.images import open_photo, photo_size
from xaikit.widgets.live import Live, control

CANVAS = (1350, 560)


class Upload(io.BytesIO):
    """An uploaded file's bytes, which go by its name."""

    def __init__(self, content: bytes = b"", name: str = "") -> None:
        super().__init__(content)
        self.name = name

    def __str__(self) -> str:
        return self.name


class Editor(Live):
    """`changed` holds the uploaded and edited samples by name. `version` counts the changes."""

    @standard_modes()
    def __init__(self, model: nn.Module, samples: Samples) -> None:
        self.given, self.model = samples, working_copy_for(model, samples)
        image_size(self.model.example)
        self.changed: dict[str, Sample] = {}
        self.version = 0
        self._last: dict[str, Any] = {}
        self._failure: Exception | None = None
        self._preview = lru_cache(16)(self._compute_preview)

        look: Any = {"style": {"description_width": "initial"}, "layout": {"width": "450px"}}
        classes = self.model.labels
        controls = {
            "image": control("image", samples.names),
            "box": control("box", {"new": 0}),
            "label": widgets.Combobox(
                description="class",
                placeholder="whichever is predicted",
                options=[classes.name(i) for i in range(len(classes.names or ()))],
                continuous_update=False,
                **look | {"layout": {"width": "290px"}},
            ),
            "across": widgets.IntRangeSlider(description="left, right", **look),
            "down": widgets.IntRangeSlider(description="top, bottom", **look),
        }
        self.upload = widgets.FileUpload(accept="image/*", multiple=True, button_style="primary")
        self.upload.observe(lambda change: self._try(self._add, change.new), "value")
        self.undo, self.keep = (widgets.Button(description=x) for x in ("Undo changes", "Save"))
        self.undo.on_click(lambda _: self._try(self._undo))
        self.keep.on_click(lambda _: self._try(self.save))
        self.note = widgets.Label()
        parts = list(controls.values())
        rows = [[self.upload, self.undo, self.keep, self.note], parts[:3], parts[3:]]
        super().__init__(self._draw, controls, rows)
        self.refresh()

    @property
    def samples(self) -> Samples:
        given, places = self.given, {name: i for i, name in enumerate(self.given.names)}
        names = list(places | self.changed)
        keys = [self.changed.get(name, places.get(name)) for name in names]
        return Samples.lazy(names, partial(_member, given), given.classes, keys)

    def _sample(self, name: str) -> Sample:
        return self.changed.get(name) or next(self.given[name].items())

    def _try(self, action: Any, *arguments: Any) -> None:
        """Run a button's action. If it fails, the next drawing says why."""
        self.paused = True
        try:
            action(*arguments)
        except Exception as error:
            self._failure = error
        self.paused = False
        self.refresh()

    def _add(self, files: Iterable) -> None:
        images, failures = self.controls["image"], []
        for file in files:
            upload = Upload(bytes(file["content"]), file["name"])
            try:
                open_photo(upload)
            except UnreadableSample as error:
                failures.append(str(error))
                continue
            stem = Path(upload.name).stem
            name = next(x for x in _numbered(stem) if x not in images.options)
            self.changed[name] = Sample(upload)
            self.version += 1
            images.options, images.value = [*images.options, name], name
            self.note.value = f"Added {name}. Move the sliders to draw its box."
        if failures:
            raise XaikitError("\n".join(failures))

    def _undo(self) -> None:
        name = self.controls["image"].value
        source = self._sample(name).source
        self.changed.pop(name, None)
        if name not in self.given.names:
            self.changed[name] = Sample(source)
        self.version, self._last = self.version + 1, {}

    def _draw(self, image: str, **values: Any) -> tuple:
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        last = self._last
        try:
            preview, size, likeliest = self._preview(image)
        except UnreadableSample:
            self._last = {}
            if self.frame is None:  # a bad first photo must not keep the others from being seen
                return Image.new("RGB", CANVAS, "white"), {}
            raise
        if image == last.get("image") and values["box"] == last["box"]:
            moved = any(values[key] != last[key] for key in ("across", "down"))
            if moved or values["label"] != last["label"]:
                self._edit(image, moved, values["label"] != last["label"], **values)
        sample = self._sample(image)
        chosen = values["box"] if image == last.get("image") else 0
        if not (image == last.get("image") and chosen == last["box"]):
            self._show(sample, chosen, size)
        self._list_boxes(sample, chosen)
        self._last = {name: widget.value for name, widget in self.controls.items()}
        return _picture(preview, size, sample, chosen), likeliest

    def _edit(
        self, name: str, moved: bool, named: bool, box: int, label: str, across: Any, down: Any
    ) -> None:
        sample = self._sample(name)
        objects: list[Any] = list(sample.objects)
        new: Any = label.strip() or None
        old = objects[box].label if box < len(objects) else sample.label
        if named and new is not None:
            self.model.labels.index(new)
        elif not named and (box < len(objects) or label == self._text(old)):
            new = old  # which may be an index, or a class that the model lacks
        if moved:
            objects[box : box + 1] = [Box(across[0], down[0], across[1], down[1], new)]
        elif box < len(objects):
            objects[box] = replace(objects[box], label=new)
        own = new if named and box == 0 else sample.label
        self.changed[name] = replace(sample, label=own, objects=tuple(objects))
        self.version += 1
        self.note.value = "Not saved yet."

    def _text(self, label: Any) -> str:
        label = as_model_sees(label, self.model, self.given.classes)
        return "" if label is None else str(label)

    def _list_boxes(self, sample: Sample, chosen: int) -> None:
        names = [f"{i}: {self._text(x.label) or 'object'}" for i, x in enumerate(sample.objects, 1)]
        self.paused = True
        self.controls["box"].options = [(name, i) for i, name in enumerate([*names, "new"])]
        self.controls["box"].value = chosen
        self.paused = False

    def _show(self, sample: Sample, chosen: int, size: tuple[int, int]) -> None:
        """Set the controls to one of the sample's objects, or to the whole photo for a new one."""
        item = sample.objects[chosen] if chosen < len(sample.objects) else Box(0, 0, *size)
        edges = _edges(item, size)
        self.paused = True
        self.controls["label"].value = self._text(
            sample.label if item.label is None else item.label
        )
        for i, key in enumerate(("across", "down")):
            self.controls[key].max, self.controls[key].value = size[i], edges[i::2]
        self.paused = False

    def _compute_preview(self, name: str) -> tuple[Image.Image, tuple[int, int], dict[str, str]]:
        source = self._sample(name).source
        bare = Samples.of({name: Sample(source)})
        rows = predict(self.model, bare).itertuples(index=False)
        photo = _photo(source)
        likeliest = {label: f"{probability:.0%}" for _, label, probability in rows}
        return ImageOps.contain(photo, CANVAS, Image.Resampling.BILINEAR), photo.size, likeliest

    def save(self, folder: str | Path = "my-photos") -> Path:
        """The folder takes a number if its name is taken. A mask is saved as the box around it."""
        if not self.changed:
            raise XaikitError("There is nothing to save yet. Upload a photo, or change a box.")
        wanted = str(Path(folder).expanduser())
        folder = next(path for path in map(Path, _numbered(wanted)) if not path.exists())
        (folder / "photos").mkdir(parents=True)
        rows: list[Any] = [["image", "label", "xmin", "ymin", "xmax", "ymax"]]
        for name, sample in self.changed.items():
            source, suffix = sample.source, Path(str(sample.source)).suffix
            if isinstance(source, Path | Upload):
                content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
                size = photo_size(source)
            else:
                content, suffix, size = encode(_photo(source)), ".png", _photo(source).size
            stems = _numbered("photos/" + re.sub(r'^\.|[\\/:*?"<>|]', "_", name))
            file = next(x + suffix for x in stems if not (folder / (x + suffix)).exists())
            (folder / file).write_bytes(content)
            boxes = [(item.label, _edges(item, size)) for item in sample.objects]
            if not boxes or boxes[0][0] != sample.label:  # the first row gives the image's label
                boxes.insert(0, (sample.label, ()))
            for label, edges in boxes:  # the apostrophe keeps a spreadsheet from running a name
                rows.append([file, re.sub(r"^(?=[-=+@])", "'", self._text(label)), *edges])
        with open(folder / "boxes.csv", "w", newline="", encoding="utf-8-sig") as table:
            csv.writer(table).writerows(rows)
        self.note.value = f"Saved in {folder}."
        return folder


def _member(given: Samples, key: Sample | int) -> Sample:
    return key if isinstance(key, Sample) else next(given[key : key + 1].items())


def _numbered(name: str) -> Iterable[str]:
    return (name if n == 1 else f"{name}-{n}" for n in count(1))


def _photo(source: Any) -> Image.Image:
    return open_photo(to_pil_image(source) if isinstance(source, Tensor) else source)


def _edges(item: Annotation, size: tuple[int, int]) -> tuple[int, ...]:
    """Left, top, right and bottom of the box around the object, in the photo's pixels."""
    if isinstance(item, Box):
        edges = item.left, item.top, item.right, item.bottom
        return tuple(min(max(0, int(x + 0.5)), end) for x, end in zip(edges, size * 2, strict=True))
    mask = Image.fromarray(item.draw(*size)).resize(size, Image.Resampling.NEAREST)
    return mask.getbbox() or (0, 0, 0, 0)


def _picture(preview: Image.Image, size: tuple[int, int], sample: Sample, chosen: int) -> Any:
    """The photo with its masks tinted and its boxes outlined: the chosen one in orange."""
    picture, scale = preview.copy(), preview.width / size[0]
    pen = ImageDraw.Draw(picture)
    for i, item in enumerate(sample.objects):
        colour = ORANGE if i == chosen else SKY
        if isinstance(item, Box):
            corners = [edge * scale for edge in _edges(item, size)]
            pen.rectangle(corners, outline="black", width=7)
            pen.rectangle(corners, outline=colour, width=5)
        else:
            mask = Image.fromarray(item.draw(*size).astype(np.uint8) * 130)
            picture.paste(colour, mask=mask.resize(picture.size, Image.Resampling.NEAREST))
    return ImageOps.pad(picture, CANVAS, color="white")
