"""The folder that the workbench saves: photos/, masks/, samples.json and boxes.csv.

samples.json describes the whole set. boxes.csv is for other programs, and has a box for each mask.
"""

import csv
import io
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
import xxhash
from PIL import Image
from torch import Tensor

from xaikit.core.errors import UnreadableSample, XaikitError
from xaikit.samples.containers import Annotation, Box, Label, Pixels, Sample, Samples
from xaikit.samples.formats.common import Fractions, read_bytes, reading
from xaikit.samples.formats.matching import files_in
from xaikit.samples.images import Decoding, size_of
from xaikit.samples.rasters import SUFFIXES, opened, read_raster

FORMAT = 1
INDEX, TABLE = "samples.json", "boxes.csv"
MARK = "xaikit samples format"  # the index's first key, which tells it from others of its name
HEADINGS = ["image", "label", "xmin", "ymin", "xmax", "ymax"]


def save_samples(
    samples: Samples, folder: Path, label_text: Callable[[Label], str], extra: dict
) -> tuple[Path, list[str]]:
    """Write a new folder, numbered if its name is taken. Returns it, and the unusable samples.

    `label_text` spells a label for the table. `extra` is added to the index.
    """
    if folder.name in ("", ".."):
        raise XaikitError(f"Give the name of a new folder, such as 'my-photos', not '{folder}'.")
    folder = Path(unused(str(folder), os.path.lexists))
    try:
        folder.mkdir(parents=True)
        try:
            return folder, _write_set(samples, folder, label_text, extra)
        except BaseException:  # half a set must not pass for the whole
            shutil.rmtree(folder)
            raise
    except OSError as error:
        raise XaikitError(f"Cannot save in {folder}: {error.strerror or error}.") from error


def unused(name: str, is_taken: Callable[[str], bool]) -> str:
    """The first of name, name-2, name-3, ... that is free."""
    names = (name if n == 1 else f"{name}-{n}" for n in count(1))
    return next(x for x in names if not is_taken(x))


def as_box_or_pixels(item: Annotation, size: tuple[int, int]) -> Box | Pixels:
    """The same object, whichever format it came in."""
    if isinstance(item, Box):
        return item
    pixels = item.draw(*size)
    is_box = isinstance(item, Fractions) and len(item.points) == 4
    return Box(*_bounds(pixels, size), item.label) if is_box else Pixels(pixels, item.label)


def _bounds(mask: np.ndarray, size: tuple[int, int]) -> tuple[int, int, int, int]:
    return Image.fromarray(mask).resize(size, Image.Resampling.NEAREST).getbbox() or (0, 0, 0, 0)


def _write_set(samples: Samples, folder: Path, label_text: Callable, extra: dict) -> list[str]:
    (folder / "photos").mkdir()
    entries, rows = [], [HEADINGS]
    stems: set[str] = set()
    for position, name in enumerate(samples.names):
        stem = _file_stem(name, stems)
        stems.add(stem.casefold())
        entry: dict[str, Any] = {"name": name}
        try:
            boxes = _write_sample(next(samples[position].items()), folder, stem, entry)
        except UnreadableSample as error:
            entry["fault"], boxes = str(error), []
        entries.append(entry)
        for label, edges in boxes:  # the apostrophe keeps a spreadsheet from running a name
            text = re.sub(r"^(?=[-=+@])", "'", label_text(label))
            rows.append([f"photos/{entry['file']}", text, *edges])
    with open(folder / TABLE, "w", newline="", encoding="utf-8-sig", errors="replace") as table:
        csv.writer(table).writerows(rows)
    index = {MARK: FORMAT, "classes": samples.classes, TABLE: _table_digest(folder), **extra}
    (folder / INDEX).write_text(json.dumps(index | {"samples": entries}, indent=1))
    return [entry["name"] for entry in entries if entry.get("fault")]


def _file_stem(name: str, taken: Container[str]) -> str:
    """A file name that any system allows, and that no other photo has, even in another case."""
    stem = re.sub(r'^[.\s]|^$|[\\/:*?"<>|\x00-\x1f]', "_", name[-60:])
    return unused(stem, lambda x: x.casefold() in taken)


def _write_sample(sample: Sample, folder: Path, stem: str, entry: dict) -> list[tuple]:
    """Write its files and fill in its entry. Returns the labels and edges for the table."""
    entry |= {"label": sample.label, "size": sample.size, "is_whole": sample.is_whole}
    entry |= {"is_tensor": isinstance(sample.source, Tensor), "decoding": asdict(sample.decoding)}
    try:
        content, suffix = _as_file(sample.source)
    except OSError as error:
        raise UnreadableSample(sample.fault or f"Cannot read {sample.source}.") from error
    entry["file"], entry["objects"] = stem + suffix, []
    (folder / "photos" / entry["file"]).write_bytes(content)
    if sample.fault:
        raise UnreadableSample(sample.fault)
    size, boxes = size_of(sample.source), []
    for number, item in enumerate((as_box_or_pixels(x, size) for x in sample.objects), 1):
        if isinstance(item, Box):
            edges = [float(edge) for edge in (item.left, item.top, item.right, item.bottom)]
            place: dict[str, Any] = {"box": edges}
        else:
            edges, place = list(_bounds(item.mask, size)), {"mask": f"{stem}_mask_{number}.png"}
            (folder / "masks").mkdir(exist_ok=True)
            Image.fromarray(item.mask).save(folder / "masks" / place["mask"])
        entry["objects"].append({"label": item.label} | place)
        boxes.append((item.label, [f"{edge:.2f}".removesuffix(".00") for edge in edges]))
    if not boxes or boxes[0][0] != sample.label:  # the first row gives the image's label
        boxes.insert(0, (sample.label, []))
    return boxes


def _as_file(source: Any) -> tuple[bytes, str]:
    """A file's content and suffix. It keeps all the bands of the source, and their depth."""
    if isinstance(source, Path | io.BytesIO):
        content = source.read_bytes() if isinstance(source, Path) else source.getvalue()
        return content, Path(str(source)).suffix
    is_tensor = isinstance(source, Tensor)
    values = source.permute(1, 2, 0).numpy() if is_tensor else read_raster(source).values
    kind = "rgb" if values.shape[2] == 3 else "minisblack"
    values = values[..., 0] if values.shape[2] == 1 else values
    file = io.BytesIO()
    if values.dtype == np.uint8:
        Image.fromarray(values).save(file, "png")
        return file.getvalue(), ".png"
    tifffile.imwrite(file, values, photometric=kind, planarconfig="contig", metadata=None)
    return file.getvalue(), ".tif"


def _table_digest(folder: Path) -> str | None:
    table = folder / TABLE
    return xxhash.xxh3_64_hexdigest(table.read_text("latin-1").encode()) if table.exists() else None


def is_saved(folder: Path) -> bool:
    with suppress(OSError), open(folder / INDEX, "rb") as file:
        return MARK.encode() in file.read(100)
    return False


def is_photos_and_table(folder: Path) -> bool:
    """Whether it holds photos/, boxes.csv and no other images, as 0.1.0 saved it."""
    if not ((folder / TABLE).is_file() and (folder / "photos").is_dir()):
        return False
    return all(path.is_relative_to(folder / "photos") for path in files_in(folder, SUFFIXES))


def read_index(folder: Path) -> dict:
    with reading(folder / INDEX, "saved samples"):
        index = json.loads(read_bytes(folder / INDEX))
        if index[MARK] != FORMAT:
            raise XaikitError(f"{folder} was saved by a newer xaikit. Upgrade to open it.")
        return index


def read_saved(folder: Path, adjust: Callable[[Sample], Sample] = replace) -> Samples:
    """The samples as they were saved, each passed through `adjust`."""
    index = read_index(folder)
    with reading(folder / INDEX, "saved samples"):
        entries = index["samples"]
        names = [entry["name"] for entry in entries]
        return Samples.lazy(names, partial(_fetch, folder, adjust), index["classes"], entries)


def warn_of_later_changes(folder: Path) -> None:
    index = read_index(folder)
    listed = {folder / "photos" / entry.get("file", "") for entry in index["samples"]}
    has_new_photos = not listed.issuperset(files_in(folder / "photos", SUFFIXES))
    if has_new_photos or _table_digest(folder) not in (None, index[TABLE]):
        warnings.warn(
            f"The set is loaded as it was saved, but {'photos/' if has_new_photos else TABLE} has "
            f"changed since. To use that, call load_samples({str(folder / 'photos')!r}, "
            f"{str(folder / TABLE)!r}), in which masks are boxes.",
            stacklevel=4,
        )


def _fetch(folder: Path, adjust: Callable[[Sample], Sample], entry: dict) -> Sample:
    file = folder / "photos" / Path(entry.get("file", "missing")).name
    if entry.get("fault"):
        return adjust(Sample(file, entry.get("label"), fault=entry["fault"]))
    try:
        with reading(file, "a saved sample"):
            source = _read_tensor(file) if entry["is_tensor"] else file
            objects = tuple(_read_object(folder, item) for item in entry["objects"])
            decoding = Decoding(**{k: _frozen(value) for k, value in entry["decoding"].items()})
            label, size, is_whole = entry["label"], _frozen(entry["size"]), entry["is_whole"]
            sample = Sample(source, label, objects, size, is_whole=is_whole, decoding=decoding)
    except XaikitError as error:
        sample = Sample(file, fault=str(error))
    return adjust(sample)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _read_tensor(file: Path) -> Tensor:
    return torch.from_numpy(np.atleast_3d(tifffile.imread(file))).permute(2, 0, 1).contiguous()


def _read_object(folder: Path, item: dict) -> Annotation:
    if "box" in item:
        left, top, right, bottom = item["box"]
        return Box(left, top, right, bottom, item["label"])
    with opened(folder / "masks" / Path(item["mask"]).name) as mask:
        return Pixels(np.array(mask.convert("L")) > 0, item["label"])
