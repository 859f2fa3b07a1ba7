"""A CSV of boxes as people type it and spreadsheets save it, and ImageNet's own."""

import csv
import io
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from xaikit.core.errors import XaikitError
from xaikit.samples.containers import Box, Sample
from xaikit.samples.formats.common import Fractions, read_text

# Headings count without case, spaces or punctuation. Of two for one column, the earlier wins.
HEADINGS = {
    "image": "image imagepath filepath path filename file imagename imagefile imageid img photo "
    "picture name id",
    "label": "label classname class labelname category categoryname labels classid target synset",
    "xmin": "xmin minx left x0 x1 x bboxx",
    "ymin": "ymin miny top y0 y1 y bboxy",
    "xmax": "xmax maxx right x2 x1",
    "ymax": "ymax maxy bottom y2 y1",
    "xcenter": "xcenter xcentre centerx centrex cx",
    "ycenter": "ycenter ycentre centery centrey cy",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "imagenet": "predictionstring",
}
LAYOUTS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("xmin", "ymin", "width", "height"),
    ("xcenter", "ycenter", "width", "height"),
)
BLANK = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
ASIDE = re.compile(r"# .*|```|(grand )?total:?", re.IGNORECASE)  # rows that are no image's
EXPECTED = "Its columns should be image, label, xmin, ymin, xmax, ymax; label or box may be absent."


def read_table(path: Path) -> tuple[dict[str, Sample], bool]:
    """What is said of each image, and whether this is ImageNet's table."""
    text = io.StringIO(read_text(path), newline=None)
    start, delimiter, header = _find_header(text, path)
    columns = _columns(header)
    layout = _layout(header, columns, path)
    found: dict[str, list] = defaultdict(list)
    text.seek(0)
    rows = csv.reader(islice(text, start + 1, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in ([cell.strip() for cell in row] for row in rows):
            if not any(cells) or cells == header or ASIDE.fullmatch(cells[0]):
                continue
            if any(cells[max(i for i, heading in enumerate(header) if heading) + 1 :]):
                raise ValueError("there are more cells than headings. Quote cells with commas")
            row = {key: cells[i] if i < len(cells) else "" for key, i in columns.items()}
            if any("\n" in cell and delimiter in cell.partition("\n")[2] for cell in cells):
                raise ValueError("a quote is not closed")
            if not row["image"]:
                raise ValueError("the image's name is missing")
            found[row["image"]] += _objects(row, layout, delimiter)
    except (ValueError, csv.Error) as error:
        raise XaikitError(f"{path}, line {start + 1 + rows.line_num}: {error}.") from error

    # No one means boxes within a single pixel, so these are fractions of the photo.
    fractions = all(max(edges) < 1.01 for image in found.values() for _, edges in image if edges)
    entries = {}
    for image, objects in found.items():
        boxes = [
            Fractions(edges, label) if fractions else Box(*edges, label)  # type: ignore[call-arg]
            for label, edges in objects
            if edges
        ]
        first_label = next((label for label, _ in objects if label), None)
        entries[image] = Sample(path, first_label, tuple(boxes))
    return entries, "imagenet" in columns


def _find_header(text: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """The line that names the most columns. Titles and notes may stand above it."""
    options = [
        (start, delimiter, [cell.strip() for cell in row])
        for (start, line), delimiter in product(enumerate(islice(text, 50)), ",;\t|")
        for row in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    best = max(options, key=lambda option: len(_columns(option[2])), default=(0, ",", []))
    if "image" not in _columns(best[2]):
        raise XaikitError(f"{path} has no heading for a column of images. {EXPECTED}")
    return best


def _plain(heading: str) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[\W_]|px$", "", heading.casefold())


def _columns(header: list[str]) -> dict[str, int]:
    free, columns = {_plain(heading): i for i, heading in enumerate(header)}, {}
    for column, names in HEADINGS.items():
        if name := next((name for name in names.split() if name in free), None):
            columns[column] = free.pop(name)
    return columns


def _layout(header: list[str], columns: dict[str, int], path: Path) -> tuple[str, ...]:
    """The four columns that hold the box, if any do."""
    plain = list(map(_plain, header))
    for i in columns.values():
        if plain.count(plain[i]) > 1:
            raise XaikitError(f"{path} has two columns called {header[i]!r}. Remove one.")
    layout = next((names for names in LAYOUTS if all(name in columns for name in names)), ())
    others = [heading for i, heading in enumerate(header) if heading and i not in columns.values()]
    has_part = any(name[0] in "xy" for name in columns) or any("box" in name for name in plain)
    if not layout and (has_part or not {"label", "imagenet"} & columns.keys()):
        raise XaikitError(f"{path} has the columns {', '.join(header)}. {EXPECTED}")
    if others and not (layout and "label" in columns):
        lacking = "label" if layout else "box"
        note = f"{path} gives no {lacking}, and these columns are not read: {', '.join(others)}."
        warnings.warn(f"{note} {EXPECTED}", stacklevel=6)
    return layout


def _objects(row: dict[str, str], layout: tuple[str, ...], delimiter: str) -> Iterator[tuple]:
    """The label and the edges of each object in one row."""
    if "imagenet" in row:
        words = row["imagenet"].split()
        for at in range(0, len(words), 5):  # counted from 0, and the last pixel is included
            left, top, right, bottom = map(float, words[at + 1 : at + 5])
            yield words[at], (left, top, right + 1, bottom + 1)
        return
    label: str | None = " ".join(unicodedata.normalize("NFC", row.get("label", "")).split())
    # Spreadsheets turn 3 into 3.0, and keep "=a" from being a formula with an apostrophe.
    label = re.sub(r"^(\d+)[.,]0+$|^'(?=[-=+@])", r"\1", label or "") or None
    if all(row[name].casefold() in BLANK for name in layout):
        yield label, None
        return
    x, y, right, bottom = (_number(name, row[name], delimiter) for name in layout)
    if "xcenter" in layout:
        x, y = x - right / 2, y - bottom / 2
    if "width" in layout:
        right, bottom = x + right, y + bottom
    if right < x or bottom < y:
        raise ValueError(f"the box ends before it starts, if read as {', '.join(layout)}")
    yield label, (x, y, right, bottom)


def _number(column: str, cell: str, delimiter: str) -> float:
    grouping = ".," if delimiter == ";" else ","
    if re.fullmatch(rf"[1-9]\d?[{grouping}]\d\d\d", cell):
        raise ValueError(
            f"{column} is {cell!r}, which may be thousands or a decimal. Write digits only"
        )
    number = unicodedata.normalize("NFKC", cell).replace(",", ".")
    number = re.sub(r"\s*px$| (?=\d{3}\b)", "", number)  # a unit, or a space between thousands
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", number):
        raise ValueError(f"{column} is {cell!r}, not a number of pixels")
    return float(number)
