"""YOLO: a text file for each image, in fractions of its size, and a file of class names."""

import warnings
from pathlib import Path

import numpy as np
import yaml

from xaikit.core.errors import XaikitError
from xaikit.samples.containers import Sample
from xaikit.samples.formats.common import (
    MAX_BYTES_PER_IMAGE,
    Fractions,
    largest_first,
    read_text,
    reading,
)


def read_yolo(path: Path) -> Sample:
    """Each line is a class number, then a box's centre and size, or a polygon's corners."""
    objects = []
    with reading(path, "YOLO labels"):
        for number, line in enumerate(read_text(path, MAX_BYTES_PER_IMAGE).splitlines(), 1):
            if not line.strip():
                continue
            label, *values = map(float, line.split())
            if len(values) in (4, 5):  # a fifth is a detector's confidence
                x, y, w, h = values[:4]
                area, values = w * h, [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
            elif len(values) >= 6 and len(values) % 2 == 0:
                xs, ys = values[::2], values[1::2]
                area = abs(np.dot(xs, np.roll(ys, 1)) - np.dot(ys, np.roll(xs, 1))) / 2
            else:
                raise ValueError(f"line {number} is neither a box nor a polygon.")
            objects.append((area, Fractions(tuple(values), int(label))))
    return Sample(path, objects=largest_first(objects))


def read_names(path: Path) -> dict[int, str]:
    """The `names` of a YAML file, or else one name on each line."""
    with reading(path, "class names"):
        text = read_text(path, MAX_BYTES_PER_IMAGE)
        if path.suffix.lower() not in (".yaml", ".yml"):
            return dict(enumerate(name.strip() for name in text.strip().splitlines()))
        names = yaml.load(text, yaml.BaseLoader)["names"]  # all text: a class "no" is not False
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): name.strip() for number, name in pairs}


def find_names(folder: Path) -> dict[int, str]:
    """The class names that lie with the labels, or up to two folders above them."""
    for place in [folder, *folder.parents][:3]:
        found = {}
        for path in sorted([*place.glob("*.y*ml"), *place.glob("classes.txt")]):
            try:
                found[path.name] = read_names(path)
            except XaikitError:  # some other YAML file
                continue
        options = list(found.values())
        if any(names != options[0] for names in options):
            note = f"{' and '.join(found)} in {place} number the classes differently."
            advice = "Give the right file as `classes`, or on the command line as --data-classes."
            warnings.warn(f"{note} {advice}", stacklevel=6)
            break
        if options:
            return options[0]
    return {}
