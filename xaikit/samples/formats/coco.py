"""COCO: one JSON file, with boxes, polygons and run-length masks."""

import json
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from xaikit.core.errors import Remedy, UnreadableSample, XaikitError
from xaikit.samples.containers import Annotation, Box, Label, Sample
from xaikit.samples.formats.common import largest_first, read_bytes, reading


@dataclass(frozen=True)
class Segmentation:
    """Polygons or run lengths. They are kept as JSON, which is far smaller than Python's lists."""

    text: str
    label: Label = None

    def draw(self, width: int, height: int) -> np.ndarray:
        from pycocotools import mask as rle

        shape = json.loads(self.text)
        try:
            if isinstance(shape, list):
                points = np.concatenate(shape).reshape(-1, 2)
                Box(*points.min(0), *points.max(0)).check(width, height)
                shape = rle.merge(rle.frPyObjects(shape, height, width))
            elif shape["size"] != [height, width]:
                raise ValueError(f"it is not {width} x {height} like its picture")
            elif isinstance(shape["counts"], list):
                if sum(shape["counts"]) != width * height:
                    raise ValueError("its runs do not fill the picture")
                shape = rle.frPyObjects(shape, height, width)
            return rle.decode(shape).astype(bool)
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise UnreadableSample(f"Cannot draw the mask of {self.label}: {error}") from error


def read_coco(path: Path, boxes: bool) -> dict[str, Sample]:
    """What is said of each image. An object's box stands in where it has no segmentation."""
    with reading(path, "a COCO file with images, annotations and categories"):
        data = json.loads(read_bytes(path))
        names = {category["id"]: category["name"] for category in data["categories"]}
        can_draw = find_spec("pycocotools") is not None
        found: dict[int, list[tuple[float, Annotation]]] = defaultdict(list)
        for item in data["annotations"]:
            label = names[item["category_id"]]
            shape = None if boxes else item.get("segmentation")
            if isinstance(shape, list):
                shape = [polygon for polygon in shape if len(polygon) >= 6]
            if shape and not can_draw:
                remedy = Remedy("Or use the boxes", "load_samples", "boxes", True)
                raise XaikitError("COCO's masks need pycocotools: pip install pycocotools.", remedy)
            if shape and not item.get("bbox"):  # a mask needs no box
                item["bbox"] = [0, 0, 0, 0]
            x, y, w, h = map(float, item["bbox"])
            box = Box(x, y, x + w, y + h, label)
            drawn = Segmentation(json.dumps(shape), label) if shape else box
            found[item["image_id"]].append((item.get("area") or w * h, drawn))
        entries = {}
        for image in data["images"]:
            size = int(image.get("width") or 0), int(image.get("height") or 0)
            objects = largest_first(found.pop(image["id"], []))
            entries[image["file_name"]] = Sample(path, None, objects, size if all(size) else None)
        if found or len(entries) < len(data["images"]):
            raise ValueError("an annotation's image_id is not among the images, or one is twice.")
        return entries
