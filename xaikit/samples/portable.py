"""Samples that need no files, for sending to another machine."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from xaikit.core.errors import UnreadableSample
from xaikit.samples.containers import Label, Sample
from xaikit.samples.images import size_of
from xaikit.samples.rasters import NamedBytes


@dataclass(frozen=True)
class Bits:
    """A mask that is already drawn, at one bit for each pixel."""

    picture: Image.Image
    label: Label

    def draw(self, width: int, height: int) -> np.ndarray:
        return np.array(self.picture)


def portable(sample: Sample) -> Sample:
    """The sample with its objects drawn, and its photo's bytes, which are not decoded yet."""
    source = sample.source
    if sample.fault:
        return replace(sample, objects=())
    try:
        masks = zip(sample.objects, sample.draw(*size_of(source)), strict=True)
        objects = tuple(Bits(Image.fromarray(mask), item.label) for item, mask in masks)
    except UnreadableSample as error:
        return replace(sample, objects=(), fault=str(error))
    if isinstance(source, Path):
        source = NamedBytes(source.read_bytes(), source.name)
    return replace(sample, source=source, objects=objects)
