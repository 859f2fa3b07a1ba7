"""From the labels in files and folder names to those that the model is asked for."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xaikit.core.errors import Remedy, XaikitError
from xaikit.samples.containers import Label, Sample, per_image
from xaikit.samples.formats import voc, yolo
from xaikit.samples.formats.common import Record
from xaikit.samples.formats.matching import existing

FOLDERS = {
    "sorted": "If the model was trained with ImageFolder, load them",
    "names": "If the numbers are its classes, load them",
    "ignored": "If the folders are no classes, load them",
}


@dataclass
class Labels:
    """The user's `label_map` and `classes`."""

    mapping: dict[str, Label]
    names: dict[int, str] | None  # of numbered labels; None if they are the model's own indices

    def name(self, label: Label) -> Label:
        text = str(label)
        if self.names is None or text in self.mapping or not text.isdecimal():
            return label
        return self.names.get(int(text), f"class {label}")

    def translate(self, label: Label) -> Label:
        name = self.name(label)
        return self.mapping.get(str(name), name)

    def apply(self, sample: Sample, record: Record, folder_label: Label = None) -> Sample:
        """The sample with the record's objects and its label.

        Among several classes, one that `mapping` mentions comes first. The folder's comes last.
        """
        own = [x for x in (record.label, *(item.label for item in record.objects)) if x is not None]
        wanted = [label for label in own if str(self.name(label)) in self.mapping]
        candidates = [*map(self.translate, wanted + own)] if own else [folder_label]
        label = next((x for x in candidates if x is not None), None)
        items: Any = record.objects + record.ignored
        objects = tuple(replace(item, label=self.translate(item.label)) for item in items)
        return replace(sample, label=label, objects=objects, size=record.size)

    def of_folders(self, names: set[str], reading: str | None) -> dict[str, Label]:
        """The label for each class folder. `reading` is the user's `folders`."""
        places = {name: place for place, name in enumerate(sorted(names))}
        numbers = {name: number for number, name in (self.names or {}).items()}
        if reading == "sorted":
            own = {x: self.translate(i) if self.names else i for x, i in places.items()}
            return {x: self.mapping.get(x, label) for x, label in own.items()}
        if names <= numbers.keys():  # such as ImageFolder's own list: "0", "1", "10", "2"
            return {x: self.mapping.get(x, numbers[x] if x.isdecimal() else x) for x in names}
        differing = [
            name
            for name, place in places.items()
            if name.isdecimal() and int(name) != place and name not in self.mapping
        ]
        if differing and reading is None and not self.names:
            name = differing[0]
            raise XaikitError(
                f"The folder {name} may hold class {int(name)}, or class {places[name]} as "
                "ImageFolder counts them, in alphabetical order.",
                *(Remedy(x, "load_samples", "folders", key) for key, x in FOLDERS.items()),
            )
        return {name: self.translate(name) for name in names}

    def are_classes(self, folders: set[str], seen: Iterable[tuple[str, Label]]) -> bool:
        """Whether folders are classes, unlike train/ and val/, by the labels `seen` in them."""
        pairs = {(folder.casefold(), str(label).casefold()) for folder, label in seen}
        is_named = bool(folders & {*self.mapping, *(self.names or {}).values()})
        if is_named or not pairs or any(folder == label for folder, label in pairs):
            return True
        places, labels = map(set, zip(*pairs, strict=True))
        return len(folders) > 1 and len(places) == len(labels) == len(pairs)


def as_label_map(label_map: Any) -> dict[str, Label]:
    """The user's `label_map`."""
    if not isinstance(label_map, Mapping | None):
        raise XaikitError(f'label_map is a dict such as {{"cat": "tabby"}}, not {label_map!r}.')
    pairs = (label_map or {}).items()
    return {str(old): per_image([new], 1, "values of label_map")[0] for old, new in pairs}


def describe_classes(classes: Any) -> yolo.Description:
    """The user's `classes`."""
    if isinstance(classes, str) and classes == "voc":
        classes = voc.CLASSES.split()
    if isinstance(classes, str | os.PathLike):
        return yolo.read_description(existing(classes))
    if not isinstance(classes, Mapping):
        return yolo.Description(dict(enumerate(map(str, [] if classes is None else classes))))
    if all(isinstance(number, int) for number in classes.values()):  # as in class_to_idx
        return yolo.Description({number: str(name) for name, number in classes.items()})
    if not all(str(number).isdecimal() for number in classes):
        remedy = Remedy("Name a mask's colours", "load_samples", "mask_values", {"#ff0000": "cat"})
        raise XaikitError("A dict of classes pairs numbers with names.", remedy)
    return yolo.Description({int(number): str(name) for number, name in classes.items()})
