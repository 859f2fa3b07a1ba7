"""A picture for each image, whose pixel values say where the objects are."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from xaikit.samples.containers import Pixels, Sample
from xaikit.samples.formats.common import largest_first
from xaikit.samples.images import opened

VOID = 255


def read_mask(path: Path, by_class: bool = False) -> Sample:
    """One object without a label or, `by_class`, an object for each value but 0 and the void."""
    with opened(path) as picture:
        values = _values(ImageOps.exif_transpose(picture), by_class)
    present = np.unique(values).tolist()
    if by_class:
        objects = [Pixels(values == value, value) for value in present if value not in (0, VOID)]
        return Sample(path, objects=largest_first((item.mask.sum(), item) for item in objects))
    if 0 not in present and present[-1] <= 3:  # a trimap: 1 object, 2 background, 3 border
        mask = values == 1
    elif (present[-1] >= 250 or len(present) > 15) and any(v >= 100 for v in present[:-1]):
        mask = values > (present[-1] + 1) / 2  # soft edges, or a trimap of black, grey and white
    elif len(present) > 2:
        mask = (values != 0) & (values != VOID)
    else:
        mask = values != 0
    return Sample(path, objects=(Pixels(mask),))


def _values(picture: Image.Image, by_class: bool) -> np.ndarray:
    if picture.mode in ("RGBA", "LA") and picture.getchannel("A").getextrema()[0] == 0:
        return np.array(picture.getchannel("A"))  # painted on a clear layer
    if len(picture.getbands()) == 1 and (picture.mode != "P" or by_class):
        return np.array(picture).astype(np.int32)
    colours = np.array(picture.convert("RGBA"))[..., :3]
    if picture.mode == "P" and np.ptp(colours, axis=2).any():
        return np.array(picture)
    return colours.max(axis=2)  # a palette of greys may list white first
