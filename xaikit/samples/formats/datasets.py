"""A torch Dataset, whose items are image, (image, label), (image, label, mask) or such a dict."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from xaikit.core.errors import XaikitError
from xaikit.core.randomness import global_seed
from xaikit.samples.containers import Label, Pixels, Sample, as_list, checked_masks, per_image
from xaikit.samples.formats.matching import names_for
from xaikit.samples.images import FIRST_FEW, Decoding, as_inputs, as_tensor, scaled, spread

_TURN = threading.RLock()  # threads share the global generators, and a Dataset's open files


def describe(dataset: Any) -> tuple[list[str], list[str] | None]:
    """The names of its images and of its classes, as far as it gives them."""
    if isinstance(dataset, Subset):
        names, classes = describe(dataset.dataset)
        names = [names[index] for index in dataset.indices]
        has_repeats = len(set(names)) < len(names)
        return list(map(str, range(len(names)))) if has_repeats else names, classes
    if hasattr(dataset, "imgs") and hasattr(dataset, "class_to_idx"):  # an ImageFolder
        names = names_for([Path(path).absolute() for path, _ in dataset.imgs])
    else:
        names = list(map(str, range(len(dataset))))
    classes = getattr(dataset, "classes", None)
    # A target_transform may renumber the classes, and then their names no longer hold.
    if getattr(dataset, "target_transform", None) or not isinstance(classes, list | tuple):
        return names, None
    return names, [", ".join(x) if isinstance(x, tuple) else str(x) for x in classes]


def listed_labels(dataset: Any, decoding: Decoding) -> list[Label] | None:
    """The labels in its `targets` or `samples`, if items from all over it bear them out."""
    if isinstance(dataset, Subset):
        labels = listed_labels(dataset.dataset, decoding)
        return labels and [labels[index] for index in dataset.indices]
    if getattr(dataset, "target_transform", None):
        return None
    try:
        listed = dataset.targets if hasattr(dataset, "targets") else [x[1] for x in dataset.samples]
        labels = per_image(listed, len(dataset), "labels")
        items = {i: read_item(dataset, i, decoding) for i in spread(range(len(labels)), FIRST_FEW)}
    except (AttributeError, LookupError, TypeError, XaikitError):  # they hold something else
        return None
    return labels if all(x.fault or x.label == labels[i] for i, x in items.items()) else None


def read_item(dataset: Any, index: int, decoding: Decoding) -> Sample:
    try:
        with _TURN, global_seed(index):  # a random transform must give the same image every time
            item = dataset[index]
    except OSError as error:
        return Sample(Path(str(index)), fault=f"Cannot read item {index} of the dataset: {error}")
    if isinstance(item, Mapping):
        if "image" not in item:
            raise XaikitError(f"The dataset's items have no key 'image', only {list(item)}.")
        item = [item.get(key) for key in ("image", "label", "mask")]
    parts = item if isinstance(item, tuple | list) else [item]
    image, label, mask = [*parts, None, None][:3]
    if getattr(label, "ndim", 0) > 1 or isinstance(label, Image.Image):
        label, mask = mask, label
    if not isinstance(image, Image.Image):
        image = _as_input(as_tensor(image), decoding)
    label = _single_class(label)
    if mask is None or isinstance(mask, str | Path):  # some datasets add the file's name
        return Sample(image, label)
    size = image.size[::-1] if isinstance(image, Image.Image) else image.shape[1:]
    pixels = checked_masks(mask, (1, *size))[0].numpy()
    return Sample(image, label, (Pixels(pixels),))


def _single_class(label: Any) -> Label:
    """The class that a label names. A regressor's value names none, and several flags not one."""
    values = as_list(label)
    if len(values) > 1:
        is_one_hot = values.count(1) == 1 and values.count(0) == len(values) - 1
        return values.index(1) if is_one_hot else None
    is_value = any(isinstance(value, float) and value % 1 for value in values)
    return None if is_value else per_image(values, 1, "labels")[0]


def _as_input(image: Tensor, decoding: Decoding) -> Tensor:
    if decoding.bands:
        if max(decoding.bands) >= len(image):
            raise XaikitError(f"The dataset's images have bands 0 to {len(image) - 1} only.")
        image = image[list(decoding.bands)]
    if decoding.value_range and image.dtype != torch.uint8:
        image = torch.from_numpy(scaled(image.double().numpy(), decoding.value_range))
    return as_inputs(image[None])[0]
