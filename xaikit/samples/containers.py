"""Images with their labels and ground truth, read only when they are needed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from xaikit.core.errors import Remedy, UnreadableSample, XaikitError, printable, unknown
from xaikit.samples.framing import Framing, frame_mask, frame_photo
from xaikit.samples.images import (
    ANY,
    FIRST_FEW,
    PHOTO,
    Decoding,
    Shape,
    as_inputs,
    as_tensor,
    decode,
    size_of,
)
from xaikit.samples.rasters import Photo

Label = int | str | None
OVERSHOOT = 0.05  # of the photo's side: so far, fractions may reach beyond its edge


class Annotation(Protocol):
    """Where one object lies. Without a label it counts for whichever class is explained."""

    @property
    def label(self) -> Label: ...

    def draw(self, width: int, height: int) -> np.ndarray:
        """The object's pixels as a boolean (height, width) array, at the photo's own size."""


@dataclass(frozen=True)
class Box:
    """A rectangle in pixels of the upright photo: Box(0, 0, width, height) covers all of it."""

    left: float
    top: float
    right: float
    bottom: float
    label: Label = None

    def draw(self, width: int, height: int) -> np.ndarray:
        self.check(width, height)
        left, top, right, bottom = (
            max(0, math.floor(edge + 0.5))
            for edge in (self.left, self.top, self.right, self.bottom)
        )
        mask = np.zeros((height, width), bool)
        mask[top:bottom, left:right] = True
        return mask

    def check(self, width: int, height: int) -> None:
        where = f"The box from ({self.left:g}, {self.top:g}) to ({self.right:g}, {self.bottom:g})"
        if not (self.left <= self.right and self.top <= self.bottom):
            raise UnreadableSample(f"{where} ends before it starts.")
        edges = self.left, self.top, self.right, self.bottom
        if max(edges) <= 1 + OVERSHOOT and any(edge % 1 for edge in edges):
            raise UnreadableSample(f"{where} is in fractions of the photo, not in pixels.")
        # Labelling tools overshoot the border by a pixel or so.
        if min(self.left, self.top) < -2 or self.right > width + 2 or self.bottom > height + 2:
            raise UnreadableSample(f"{where} lies outside its {width} x {height} picture.")


@dataclass(frozen=True)
class Pixels:
    """A mask that is already drawn."""

    mask: np.ndarray
    label: Label = None

    def draw(self, width: int, height: int) -> np.ndarray:
        rows, columns = self.mask.shape
        if abs(rows * width - columns * height) > max(width, height):  # scaled is fine
            raise UnreadableSample(
                f"The mask is {columns} x {rows}, but its picture is {width} x {height}."
            )
        return self.mask


@dataclass(frozen=True)
class Sample:
    """One image. Photos are resized to suit the model; tensors are used as they are."""

    source: Photo | Tensor
    label: Label = None
    objects: tuple[Annotation, ...] = ()
    size: tuple[int, int] | None = None  # the width and height at which it was annotated
    fault: str | None = None  # why it cannot be used, if that is known before it is read
    is_whole: bool = False  # it is resized whole, even for a model that declares a crop
    decoding: Decoding = field(default_factory=Decoding)

    def read(
        self, shape: Shape, framing: Framing | None = None
    ) -> tuple[Tensor, list[tuple[Label, Tensor]]]:
        """The image, and each object's label and mask at the same size. Safe in threads."""
        if self.fault:
            raise UnreadableSample(self.fault)
        if isinstance(self.source, Tensor):
            image, size, framing = self.source, size_of(self.source), None
        else:
            bands = decode(self.source, shape[0], self.decoding)
            channels = (shape[0] or 3) if len(bands) == 1 else 1  # that each picture becomes
            one = (channels, *shape[1:])
            image = torch.cat([frame_photo(band, one, framing, self.is_whole) for band in bands])
            size = bands[0].size
        drawn = self.draw(*size)
        masks = [frame_mask(mask, size, image.shape[1:], framing, self.is_whole) for mask in drawn]
        return image, [(item.label, mask) for item, mask in zip(self.objects, masks, strict=True)]

    def draw(self, width: int, height: int) -> Iterator[np.ndarray]:
        if self.size and self.size != (width, height):
            raise UnreadableSample(
                f"It was annotated at {self.size[0]} x {self.size[1]}, but upright it is "
                f"{width} x {height}. Was it resized or turned since?"
            )
        return (item.draw(width, height) for item in self.objects)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would store the whole batch with each tensor that is a view of it."""
        source = self.source
        return vars(self) | {"source": source.clone() if isinstance(source, Tensor) else source}


class Samples:
    """Images (N, C, H, W) in [0, 1], with optional labels (N) and masks (N, H, W).

    Index it by slice, position, name, or a list of those or of booleans: `samples["dog"]`.
    `classes` names the integer labels, where they are not the model's own indices.
    """

    # Where fetching a member decodes its photo, this gives its labels alone, if they are known.
    peek: Callable[[Any], Sample | None] | None = None

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        masks: Any = None,
        names: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        images = as_inputs(images)
        count = len(images)
        self.names = [printable(str(name)) for name in (range(count) if names is None else names)]
        if not len(set(self.names)) == len(self.names) == count:
            raise XaikitError(f"{count} images need {count} different names.")
        objects: list[tuple[Annotation, ...]] = [()] * count
        if masks is not None:
            drawn = checked_masks(masks, (count, *images.shape[2:]))
            objects = [(Pixels(mask.numpy()),) for mask in drawn]
        items = list(map(Sample, images, per_image(labels, count, "labels"), objects))
        self.classes = class_names(classes)
        self._fetch: Callable[[Any], Sample] = _itself
        self._keys: Sequence[Any] = items

    @classmethod
    def lazy(
        cls,
        names: Sequence[str],
        fetch: Callable[[Any], Sample],
        classes: Sequence[str] | None = None,
        keys: Sequence[Any] | None = None,
    ) -> "Samples":
        """Samples whose i-th member is `fetch(keys[i])` or `fetch(i)`, called when it is needed.

        A slice keeps only its own keys, so it is small to send to another process.
        """
        samples = cls.__new__(cls)
        samples.names, samples._fetch = list(names), fetch
        samples._keys = range(len(names)) if keys is None else keys
        samples.classes = class_names(classes)
        return samples

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> "Samples":
        everything = range(len(self))
        if isinstance(index, slice):
            chosen: Sequence[int] = everything[index]
        else:
            keys = as_list(index)
            if keys and isinstance(keys[0], bool):
                if len(keys) != len(self):
                    raise XaikitError(f"Got {len(keys)} of True or False for {len(self)} images.")
                keys = [i for i in everything if keys[i]]
            chosen = [self._find(key) if isinstance(key, str) else everything[key] for key in keys]
        names, members = [self.names[i] for i in chosen], [self._keys[i] for i in chosen]
        part = Samples.lazy(names, self._fetch, self.classes, members)
        part.peek = self.peek
        return part

    def split(self, size: int) -> Iterator["Samples"]:
        """The samples, so many at a time."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def _find(self, name: str) -> int:
        if name not in self.names:
            raise XaikitError(unknown("image", name, self.names))
        return self.names.index(name)

    def __repr__(self) -> str:
        return f"<{len(self)} samples: {', '.join(self.names[:6])}{', ...' * (len(self) > 6)}>"

    def items(self) -> Iterator[Sample]:
        """Each member. Those of a torch Dataset are fetched with the global generators seeded,
        so no other thread may seed these, or draw from them, meanwhile."""
        return map(self._fetch, self._keys)

    def all_labels(self) -> Iterator[tuple[str, Label, list[Label]]]:
        """Each image's name, its label and its objects' labels, without decoding every photo.

        Of a Dataset that does not list its labels, only the first few items are given.
        """
        for position, (name, key) in enumerate(zip(self.names, self._keys, strict=True)):
            item = (self.peek or self._fetch)(key)
            if item is None and position >= FIRST_FEW:
                return
            item = item or self._fetch(key)
            yield name, item.label, [x.label for x in item.objects]

    @classmethod
    def of(cls, items: Mapping[str, Sample]) -> "Samples":
        """Samples from their members, by name."""
        return cls.lazy(list(items), _itself, keys=list(items.values()))

    @property
    def images(self) -> Tensor:
        """All the images at once; files at 224 x 224, in RGB or with their own bands."""
        images = [item.read((ANY, *PHOTO[1:]))[0] for item in self.items()]
        if len(counts := sorted({len(image) for image in images})) > 1:
            remedy = Remedy("Choose the bands", "load_samples", "bands", list(range(counts[0])))
            raise XaikitError(f"Some images have {counts[0]} bands, and some {counts[1]}.", remedy)
        return torch.stack(images)

    @property
    def masks(self) -> Tensor:
        """The labelled class's objects in each of `images`; empty where there are none."""
        masks = []
        for item in self.items():
            image, objects = item.read((ANY, *PHOTO[1:]))
            masks.append(union([m for label, m in objects if label in (None, item.label)], image))
        return torch.stack(masks)

    @property
    def labels(self) -> Any:
        """A tensor where all labels are indices, else a list."""
        labels = [item.label for item in self.items()]
        return torch.tensor(labels) if all(isinstance(x, int) for x in labels) else labels


def _itself(sample: Sample) -> Sample:
    return sample


def class_names(classes: Any) -> list[str] | None:
    """Names in the order of their indices, from a list or from a dict either way round."""
    if isinstance(classes, Mapping):
        if all(isinstance(index, int) for index in classes.values()):
            names = {str(index): name for name, index in classes.items()}
        else:
            names = {str(index): name for index, name in classes.items()}
        if set(names) != set(map(str, range(len(classes)))):
            raise XaikitError("A dict of classes must pair each index from 0 up with one name.")
        classes = [names[str(index)] for index in range(len(names))]
    if isinstance(classes, str | set):
        raise XaikitError("classes is a list of names, in the order of their indices.")
    return None if classes is None else [str(name) for name in classes]


def union(masks: list[Tensor], image: Tensor) -> Tensor:
    return torch.stack(masks).any(0) if masks else torch.zeros(image.shape[1:], dtype=torch.bool)


def as_list(values: Any) -> list[Any]:
    """One value or several as Python's own, even from arrays or from tensors on any device."""
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, list | tuple | range) else [values]
    return [value.item() if hasattr(value, "item") else value for value in values]


def per_image(values: Any, count: int, what: str) -> list[Label]:
    """One label for each image. A single one serves them all."""
    values = as_list(values)
    if len(values) not in (1, count):
        raise XaikitError(f"Got {len(values)} {what} for {count} images; give one, or one each.")
    values = [int(v) if isinstance(v, float | bool) and v % 1 == 0 else v for v in values]
    for value in values:
        if not isinstance(value, Label):
            raise XaikitError(f"The {what} must be class indices or names, not {value!r}.")
    return values * (count // len(values))


def checked_masks(masks: Any, expected: Shape) -> Tensor:
    masks = as_tensor(masks)
    if masks.ndim == 2:
        masks = masks[None]
    elif masks.ndim == 4:
        masks = masks.squeeze(1)
    if masks.shape != expected:
        raise XaikitError(f"The masks have shape {tuple(masks.shape)}, not {expected}.")
    if masks.dtype != torch.bool and ((masks != 0) & (masks != masks.max())).any():
        raise XaikitError("Masks must be binary. Say which pixels count, as in masks > 0.5.")
    return masks != 0
