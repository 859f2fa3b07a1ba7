"""`load_samples`: from image files and their annotations to Samples."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from xaikit.core.errors import XaikitError, printable
from xaikit.samples import saved
from xaikit.samples.annotations import (
    Annotations,
    Entry,
    Options,
    read_annotations,
    read_entry,
    read_masks,
)
from xaikit.samples.containers import Label, Pixels, Sample, Samples
from xaikit.samples.folders import find_photos
from xaikit.samples.formats import datasets
from xaikit.samples.formats.columns import as_columns
from xaikit.samples.formats.common import Record
from xaikit.samples.formats.mask_files import open_mask
from xaikit.samples.formats.masks import as_values
from xaikit.samples.formats.matching import existing, match, names_for, refuse_namesakes, split
from xaikit.samples.formats.table import read_table
from xaikit.samples.images import CHECKED, FIRST_FEW, Decoding, settle_range, size_of, spread
from xaikit.samples.labels import FOLDERS, Labels, as_label_map, describe_classes


def load_samples(
    images: Any = None,
    annotations: str | os.PathLike | None = None,
    label_map: Mapping[Any, Label] | None = None,
    *,
    classes: Any = None,
    boxes: bool = False,
    resize: Literal["whole"] | None = None,
    value_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
    columns: Mapping[str, str | None] | None = None,
    folders: Literal["names", "sorted", "ignored"] | None = None,
    mask_values: Any = None,
    mask_threshold: float | None = None,
) -> Samples:
    """Images with their labels and ground truth. Pixels are read only when they are needed.

    images: a file, a list of files or PIL images, a folder, a folder of class-named folders, a
        folder that the workbench saved, or a torch Dataset. By default the bundled photos;
        `annotations="masks"` gives those with masks.
    annotations: a CSV (image, label, xmin, ymin, xmax, ymax; or ImageNet's), COCO's JSON, CVAT's
        XML, YOLO's YAML, or a folder of Pascal VOC, YOLO or LabelMe files, or of masks.
    label_map: the model's class for each of the data's, as in {"cat": "tabby", "dog": 207}.
    classes: the names of numbered labels and mask values: a list, a dict, a file, or "voc".
    boxes: use COCO's boxes, even where it has masks.
    resize: "whole" keeps all of each photo, even for a model that declares a crop.
    value_range: black and white in images that are not 8-bit, as in (0, 4095).
    bands: the bands that the model gets, counted from 0, as in [3, 2, 1].
    columns: a table's own headings, as in {"image": "patientId"}.
    folders: whether class folders give their "names", their "sorted" place, or are "ignored".
    mask_values: the objects' values or colours in masks: [2], or {"#ff0000": "cat"}.
    mask_threshold: the value above which a mask's pixels are the object.
    """
    _check_choice("resize", resize, ["whole"])
    _check_choice("folders", folders, list(FOLDERS))
    if mask_values is not None and mask_threshold is not None:
        raise XaikitError("Give mask_values or mask_threshold, not both.")
    described = describe_classes(classes)
    options = Options(described, boxes, as_columns(columns), as_values(mask_values), mask_threshold)
    labels = Labels(as_label_map(label_map), described.names or None)
    # What all the samples have in common.
    template = Sample(Path(), is_whole=resize == "whole", decoding=_decoding(value_range, bands))
    if images is None:
        _check_used(options, "bundled")
        return _bundled(annotations, labels, replace(template, is_whole=True))
    if isinstance(images, str | os.PathLike | Image.Image):
        images = [images]
    if isinstance(images, Samples) or hasattr(images, "shape") and not hasattr(images, "str"):
        raise XaikitError("load_samples reads files. For tensors, use Samples(images, labels).")
    if hasattr(images, "batch_size"):  # a DataLoader
        images = images.dataset
    if hasattr(images, "str") or not hasattr(images, "__getitem__"):  # a column, or a glob
        images = list(images) if hasattr(images, "__iter__") else [images]
    if not hasattr(images, "__len__"):
        raise XaikitError("A Dataset must have a length, and give its items by index.")
    if not len(images):
        raise XaikitError("There are no images to load.")
    if isinstance(images, list | tuple) and all(isinstance(x, str | os.PathLike) for x in images):
        places = list(map(existing, images))
        source = None if annotations is None else existing(annotations)
        if source is None and len(places) == 1:
            if saved.is_saved(places[0]):
                _check_used(options, "saved")
                return _from_saved(places[0], labels, template)
            if saved.is_photos_and_table(places[0]):
                places, source = [places[0] / "photos"], places[0] / saved.TABLE
        return _from_files(places, source, options, labels, folders, template)
    if annotations is not None:
        raise XaikitError("Annotations are matched by file name, so give the images as files.")
    _check_used(options, "dataset")
    return _from_dataset(images, labels, template)


def _check_choice(argument: str, value: Any, choices: list[str]) -> None:
    if value is not None and value not in choices:
        raise XaikitError(f"{argument} is {', '.join(map(repr, choices))} or None, not {value!r}.")


def _check_used(options: Options, kind: str) -> None:
    if options.columns and kind not in ("table", "ImageNet"):
        raise XaikitError("columns names the headings of a CSV, but the annotations are none.")
    if (options.mask_values or options.mask_threshold is not None) and kind != "mask":
        raise XaikitError("mask_values and mask_threshold are for mask files, but there are none.")


def _decoding(value_range: Any, bands: Any) -> Decoding:
    if value_range is not None:
        low = high = math.nan
        with suppress(TypeError, ValueError):
            low, high = map(float, value_range)
        if not -math.inf < low < high < math.inf:
            raise XaikitError(f"value_range is (black, white), as in (0, 4095), not {value_range}.")
        value_range = low, high
    if bands is not None:
        texts = list(map(str, bands if hasattr(bands, "__iter__") else [bands]))
        if not texts or not all(text.isdecimal() for text in texts):
            raise XaikitError(f"bands are counted from 0, as in [3, 2, 1], not {bands!r}.")
        bands = tuple(map(int, texts))
    return Decoding(value_range, bands)


def _bundled(annotations: Any, labels: Labels, template: Sample) -> Samples:
    if annotations not in (None, "boxes", "masks"):
        raise XaikitError('Give the images too. The bundled photos have "boxes" and "masks".')
    data = Path(str(files("xaikit.data")))
    items = {}
    for file, record in read_table(data / "boxes.csv", [], {})[0].items():
        photo = data / "photos" / file
        if annotations == "masks":
            if not (mask := data / "masks" / f"{photo.stem}.png").exists():
                continue
            record = replace(record, objects=(Pixels(open_mask(mask).numbers > 0, record.label),))
        items[photo.stem] = labels.apply(replace(template, source=photo), record)
    return Samples.of(items)


def _from_saved(folder: Path, labels: Labels, template: Sample) -> Samples:
    samples = saved.read_saved(folder, partial(_with_options, labels, template))
    saved.warn_of_later_changes(folder)
    if samples.classes and (labels.mapping or labels.names):
        labels.names, samples.classes = labels.names or dict(enumerate(samples.classes)), None
    _warn_early(samples, list(range(min(CHECKED, len(samples)))))
    return samples


def _with_options(labels: Labels, template: Sample, sample: Sample) -> Sample:
    """The arguments of `load_samples` win over what was saved."""
    given = {name: value for name, value in vars(template.decoding).items() if value}
    items: Any = sample.objects
    return replace(
        sample,
        label=labels.translate(sample.label),
        objects=tuple(replace(item, label=labels.translate(item.label)) for item in items),
        is_whole=sample.is_whole or template.is_whole,
        decoding=replace(sample.decoding, **given),
    )


def _from_dataset(dataset: Any, labels: Labels, template: Sample) -> Samples:
    names, classes = datasets.describe(dataset)
    if classes and labels.mapping and not labels.names:
        labels.names = dict(enumerate(classes))
    read = partial(datasets.read_item, dataset, decoding=template.decoding)
    if isinstance(read(0).source, Image.Image):
        count = len(dataset) if isinstance(dataset, list | tuple) else FIRST_FEW
        pictures: Any = [read(i).source for i in spread(range(len(dataset)), count)]
        template = replace(template, decoding=settle_range(pictures, template.decoding))
    fetch = partial(_fetch_item, dataset, labels, template)
    samples = Samples.lazy(names, fetch, None if labels.mapping else classes)
    samples.peek = partial(_peek_item, datasets.listed_labels(dataset, template.decoding), labels)
    return samples


def _fetch_item(dataset: Any, labels: Labels, template: Sample, index: int) -> Sample:
    item = datasets.read_item(dataset, index, template.decoding)
    sample = replace(template, source=item.source, fault=item.fault)
    return labels.apply(sample, Record(item.label, item.objects))


def _peek_item(listed: list[Label] | None, labels: Labels, index: int) -> Sample | None:
    return None if listed is None else Sample(Path(), labels.translate(listed[index]))


def _from_files(
    places: list[Path],
    source: Path | None,
    options: Options,
    labels: Labels,
    folders: str | None,
    template: Sample,
) -> Samples:
    class_folders, masks = find_photos(places, source)
    photos = list(class_folders)
    if source:
        annotations = read_annotations(source, class_folders, options)
    elif masks:
        root = Path(os.path.commonpath([place.parent for place in places]))
        annotations = read_masks(masks, root, class_folders, options)
    else:
        annotations = Annotations("none", {})
    _check_used(options, annotations.kind)
    entries, matched = annotations.entries, match(annotations.entries, photos)
    if (source or masks) and not matched:
        example = f"such as {next(iter(entries))!r}" if entries else "of which there are none"
        raise XaikitError(
            f"None of the annotations in {source or places[0]}, {example}, is for one of the "
            f"images, such as {photos[0].name!r}. They are matched by file name."
        )
    if source and annotations.kind != "mask":
        refuse_namesakes(dict(spread(list(matched.items()), FIRST_FEW)), source.parent)
    own = {photo: entries[reference] for photo, reference in matched.items()}
    named = labels if annotations.names is None else replace(labels, names=annotations.names)
    by_folder = _folder_labels(class_folders, own, labels, named, folders)
    keys: dict[str, tuple[Path, Label, Entry | str]] = {
        name: (photo, by_folder.get(class_folders[photo]), own.get(photo, Record()))
        for name, photo in zip(names_for(photos), photos, strict=True)
    }
    if any(place.is_dir() for place in places):
        for reference in _missing(annotations, set(matched.values())):
            stem = split(reference)[1]
            fault = f"The image {reference} is annotated, but not in {places[0].name}."
            name = f"{reference} (missing)" if stem in keys else stem
            keys[name] = (places[0] / stem, None, fault)

    template = replace(template, decoding=settle_range(photos, template.decoding))
    names = [printable(name) for name in keys]
    samples = Samples.lazy(names, partial(_fetch_file, named, template), keys=list(keys.values()))
    _warn_early(samples, [*range(min(CHECKED, len(photos))), *range(len(photos), len(keys))])
    return samples


def _fetch_file(labels: Labels, template: Sample, key: tuple[Path, Label, Entry | str]) -> Sample:
    """The key has the photo, its folder's label, and its annotations or what is wrong with it."""
    photo, folder_label, entry = key
    record = entry if isinstance(entry, str) else read_entry(entry)
    if isinstance(record, str):
        return Sample(photo, fault=record)
    return labels.apply(replace(template, source=photo), record, folder_label)


def _folder_labels(
    class_folders: dict[Path, str | None],
    entries: dict[Path, Entry],
    labels: Labels,
    named: Labels,
    reading: str | None,
) -> dict[str | None, Label]:
    """The label of each folder's photos, for those whose annotations give none."""
    names = {name for name in class_folders.values() if name is not None}
    if not names or reading == "ignored":
        return {}
    checked, seen = spread(list(entries), CHECKED), []
    for photo in checked:
        if isinstance(record := read_entry(entries[photo]), Record):
            found = [record.label, *(item.label for item in record.objects + record.ignored)]
            folder = class_folders[photo] or ""
            seen.append([(folder, named.name(label)) for label in found if label is not None])
    if reading is None:
        # Nothing is asked about numbered folders whose labels would not be used.
        all_have_labels = len(entries) == len(class_folders) and all(seen)
        is_numbered = any(name.isdecimal() for name in names)
        if not labels.are_classes(names, chain(*seen)) or (all_have_labels and is_numbered):
            return {}
    return dict(labels.of_folders(names, reading).items())


def _missing(annotations: Annotations, used: set[str]) -> list[str]:
    """The annotated images that the folder lacks, unless it is a subset of a data set."""
    absent = [reference for reference in annotations.entries if reference not in used]
    return absent if annotations.kind == "table" or len(absent) <= len(used) else []


def _warn_early(samples: Samples, positions: list[int]) -> None:
    part, problems = samples[positions], []
    for name, sample in zip(part.names, part.items(), strict=True):
        try:
            if sample.fault:
                raise XaikitError(sample.fault)
            for _ in sample.draw(*size_of(sample.source)):
                pass
        except XaikitError as error:
            problems.append(f"\n  {name}: {error}")
    if problems:
        count = f"{len(problems)} of the {len(samples)} images"
        warnings.warn(f"{count} will count as undefined:{''.join(problems[:10])}", stacklevel=4)
