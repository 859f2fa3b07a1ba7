"""Bringing a photo and its masks to a model's input size."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from xaikit.core.errors import XaikitError
from xaikit.samples.images import Shape


class Framing(Hashable, Protocol):
    """A model's own transform, from a picture to (1 or 3, H, W) in [0, 1]."""

    size: Shape | None  # of its results, unless that depends on the photo
    is_linear: bool  # it does the same to every picture, unlike trimming or equalising
    colours: Tensor | None  # the matrix by which it mixes red, green and blue, if it does

    def __call__(self, picture: Image.Image) -> Tensor: ...


def frame_photo(
    photo: Image.Image, shape: Shape, framing: Framing | None, is_whole: bool
) -> Tensor:
    """A picture in RGB, or of one band from 0 to 255, as (1 or 3, height, width) in [0, 1]."""
    channels, height, width = shape
    colours = framing.colours if framing and photo.mode == "RGB" else None
    makes_grey = channels == 1 and photo.mode == "RGB" and colours is None
    if framing and _goes_through(framing, (height, width), is_whole):
        image = _resized(framing(photo.convert("L") if makes_grey else photo), (height, width))
    else:
        photo = photo.resize((width, height), Image.Resampling.BILINEAR)
        image = pixels(photo.convert("L") if makes_grey else photo)
        image = image if colours is None else torch.einsum("ij,jhw->ihw", colours, image)
    return image.repeat(3, 1, 1) if (len(image), channels) == (1, 3) else image[:channels]


def frame_mask(
    mask: np.ndarray,
    photo_size: tuple[int, int],
    size: Shape,
    framing: Framing | None = None,
    is_whole: bool = False,
) -> Tensor:
    """A boolean mask of a photo with this width and height, as it lies in the framed photo."""
    picture = Image.fromarray(mask)
    if not (framing and _goes_through(framing, size, is_whole)):
        resized = picture.resize((size[1], size[0]), Image.Resampling.NEAREST)
        return torch.from_numpy(np.asarray(resized.convert("L")) > 0)
    if not framing.is_linear:
        raise XaikitError(
            "Masks and boxes cannot follow the transform, since it depends on what a photo shows, "
            "as trimming and equalising do. Apply that step to the files beforehand, or put it "
            "into the network, and leave resizing, cropping and normalising in the transform."
        )
    picture = picture.resize(photo_size, Image.Resampling.NEAREST).convert("L")
    return _resized(framing(picture) - _padding(framing, photo_size), size)[0] > 0.5


@lru_cache(maxsize=16)
def _padding(framing: Framing, photo_size: tuple[int, int]) -> Tensor:
    """What the transform makes of a black photo: any border that it adds."""
    return framing(Image.new("L", photo_size))


def _goes_through(framing: Framing, size: Shape, is_whole: bool) -> bool:
    """Otherwise the whole photo is resized, and only the transform's mix of colours is kept."""
    if framing.size in (None, size) and not is_whole:
        return True
    if framing.size is not None and not framing.is_linear:
        raise XaikitError(
            "The transform depends on what a photo shows, so it cannot be applied without its "
            "resize and crop. Leave out size= and resize=, and use your own photos: the bundled "
            "ones are always resized whole."
        )
    return not framing.is_linear


def _resized(image: Tensor, size: Shape) -> Tensor:
    if image.shape[1:] == size:
        return image
    return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]


def pixels(picture: Image.Image) -> Tensor:
    """The picture as (channels, height, width) in [0, 1]."""
    values = np.atleast_3d(np.array(picture.convert("L") if picture.mode == "1" else picture))
    return torch.from_numpy(values).permute(2, 0, 1).contiguous().clamp(0, 255) / 255
