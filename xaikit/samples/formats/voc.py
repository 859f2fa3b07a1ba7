"""Pascal VOC: an XML file for each image."""

from pathlib import Path
from xml.etree import ElementTree

from xaikit.samples.containers import Box, Sample
from xaikit.samples.formats.common import MAX_BYTES_PER_IMAGE, largest_first, read_bytes, reading

CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
EDGES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path) -> Sample:
    with reading(path, "Pascal VOC"):
        root = ElementTree.fromstring(read_bytes(path, MAX_BYTES_PER_IMAGE))
        if root.tag != "annotation":
            raise KeyError("<annotation>")
        boxes = []
        for item in root.findall("object"):
            edges = {edge.tag: edge.text or "" for edge in item.findall("bndbox/*")}
            left, top, right, bottom = (float(edges[name]) for name in EDGES)
            # Pixels are counted from 1, and the last one is included.
            box = Box(left - 1, top - 1, right, bottom, item.findtext("name", "").strip() or None)
            boxes.append(((right - box.left) * (bottom - box.top), box))
        width, height = (int(float(root.findtext(f"size/{x}") or 0)) for x in ("width", "height"))
        size = (width, height) if width and height else None
        return Sample(path, objects=largest_first(boxes), size=size)
