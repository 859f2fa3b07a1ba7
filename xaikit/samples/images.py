"""From an image file or array to values in [0, 1]."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaikit.core.errors import Remedy, UnreadableSample, XaikitError
from xaikit.samples.rasters import Photo, Raster, name_of, read_header, read_plain, read_raster

Shape = tuple[int, ...]
Range = tuple[float, float]
ANY = 0  # in place of a number of channels: RGB, or the file's own bands
PHOTO: Shape = (3, 224, 224)
FULL_16_BITS = (0, 65535)
CHECKED = 100  # so many images are checked when they are loaded, the rest when they are read
FIRST_FEW = 8  # or so many, where the check must decode them
ONLY_IMAGES = (
    "Signals (N, C, L), volumes and videos (N, C, D, H, W) are not explained as such. Pass them as "
    "vectors, inputs.flatten(1), to nn.Sequential(nn.Unflatten(1, inputs.shape[1:]), net)."
)


@dataclass(frozen=True)
class Decoding:
    """What is known of a set of images beyond what each file says."""

    value_range: Range | None = None  # black and white in the images that are not 8-bit
    bands: tuple[int, ...] | None = None  # those that the model gets, counted from 0
    uses_16_bits: bool = False  # the set's other images show it, even if this one is dark


def size_of(source: Photo | Tensor) -> tuple[int, int]:
    """The width and height of a tensor, or of the upright photo without decoding it."""
    if isinstance(source, Tensor):
        return source.shape[-1], source.shape[-2:][0]  # a vector has one side only
    return read_header(source).size


def decode(source: Photo, channels: int, decoding: Decoding) -> list[Image.Image]:
    """The image upright and on white: one picture in RGB, or one from 0 to 255 for each band."""
    if channels in (ANY, 1, 3) and decoding.bands is None and (photo := read_plain(source)):
        return [_on_white(photo)]
    raster = read_raster(source)
    values, alpha = _bands_and_alpha(source, raster, channels, decoding.bands)
    count = values.shape[2]
    if channels not in (ANY, count) and {count, channels} != {1, 3}:
        found = f"{count} band{'s' * (count > 1)}{'' if alpha is None else ' and transparency'}"
        choose = Remedy("Choose the bands", "load_samples", "bands", list(range(channels)))
        remedies = [choose] if raster.values.shape[2] >= channels else []
        cause = f"The image {name_of(source)} has {found}, but the model takes {channels}."
        raise UnreadableSample(cause, *remedies)
    if values.dtype != np.uint8:
        values = 255 * scaled(values, _range_of(source, raster, values, decoding))
    values = 255 - values if raster.is_negative else values
    if alpha is not None:
        values = alpha * values + (1 - alpha) * 255
    if (count, channels) == (3, 1):
        values = values @ np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow makes grey
    return [Image.fromarray(band) for band in values.transpose(2, 0, 1)]


def scaled(values: np.ndarray, value_range: Range) -> np.ndarray:
    """The range brought to [0, 1]. What lies outside it is black or white."""
    low, high = value_range
    return ((values.astype(np.float64) - low) / (high - low or 1)).clip(0, 1).astype(np.float32)


def settle_range(sources: Sequence[Photo], decoding: Decoding) -> Decoding:
    """Look at a few of the deep images, and ask for their range unless they show it."""
    if decoding.value_range:
        if decoding.value_range != (0, 255) and all(_is_deep(x) is False for x in sources):
            raise XaikitError("value_range is for images that are not 8-bit, but these all are.")
        return decoding
    deep = [source for source in spread(sources, CHECKED) if _is_deep(source)]
    full, unknown = 0, []
    for source in spread(deep, FIRST_FEW):
        with suppress(UnreadableSample):
            raster = read_raster(source)
            values, _ = _bands_and_alpha(source, raster, ANY, decoding.bands)
            evident = _evident_range(raster, values)
            full += evident == FULL_16_BITS
            unknown += [] if evident else [(source, values.min(), values.max())]
    if unknown and (full < len(unknown) or not all(_fit_16_bits(*x[1:]) for x in unknown)):
        sources, lows, highs = zip(*unknown, strict=True)
        raise XaikitError(*_question(f"Images such as {name_of(sources[0])} have", lows, highs))
    return replace(decoding, uses_16_bits=full > 0)


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most so many of the items, from all over the sequence."""
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def _is_deep(source: Photo) -> bool | None:
    with suppress(UnreadableSample):
        return read_header(source).is_deep
    return None


def _on_white(photo: Image.Image) -> Image.Image:
    if photo.has_transparency_data:
        paper = Image.new("RGBA", photo.size, "white")
        photo = Image.alpha_composite(paper, photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _bands_and_alpha(
    source: Photo, raster: Raster, channels: int, bands: tuple[int, ...] | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values that are the image, and its opacity in [0, 1] if it has one."""
    values, count = raster.values, raster.values.shape[2]
    if bands is not None:
        if max(bands) >= count:
            has = f"has bands 0 to {count - 1}, and no band {max(bands)}"
            raise UnreadableSample(f"The image {name_of(source)} {has}.")
        values = values[..., list(bands)]
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableSample(f"The image {name_of(source)} contains NaN or infinity.")
    if bands is not None or not raster.has_alpha:
        return values, None
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    alpha = scaled(values[..., -1:], (0, opaque))
    # TIFF writers call any fourth band alpha. True alpha is more often opaque than partly so.
    is_cutout = (alpha == 1).sum() > ((alpha > 0) & (alpha < 1)).sum()
    is_alpha = is_cutout or (not raster.is_tiff and channels != count)
    return (values[..., :-1], alpha) if is_alpha else (values, None)


def _range_of(source: Photo, raster: Raster, values: np.ndarray, decoding: Decoding) -> Range:
    if known := decoding.value_range or _evident_range(raster, values):
        return known
    low, high = values.min(), values.max()
    if decoding.uses_16_bits and _fit_16_bits(low, high):
        return FULL_16_BITS
    raise UnreadableSample(*_question(f"The image {name_of(source)} has", [low], [high]))


def _evident_range(raster: Raster, values: np.ndarray) -> Range | None:
    """The range that the file declares, or that its values leave no doubt of."""
    low, high = values.min(), values.max()
    if raster.white:
        return 0, raster.white
    if values.dtype.kind == "f":
        return (0, 1) if low >= 0 and high <= 1 else None
    if not _fit_16_bits(low, high) or values.dtype.itemsize == 1:
        return None
    if not (values % 257).any():  # 8 bits, stretched to 16
        return FULL_16_BITS
    # Fewer bits cannot span half of the range. Hot pixels and 65535 for "no data" do not count.
    dark, bright = np.percentile(values[values < 65535], [1, 99])
    return FULL_16_BITS if bright - dark >= 2**15 else None


def _fit_16_bits(low: Any, high: Any) -> bool:
    return isinstance(low, np.integer) and bool(low >= 0 and high <= 65535)


def _question(subject: str, lows: Sequence[Any], highs: Sequence[Any]) -> tuple[str, Remedy]:
    low, high = min(lows), max(highs)
    example = (math.floor(low), math.ceil(high))
    if _fit_16_bits(low, high):
        example = (0, 2 ** max(1, int(high).bit_length()) - 1)
    advice = "Give the values that were black and white in training"
    cause = f"{subject} values from {low:g} to {high:g}, and no declared range."
    return cause, Remedy(advice, "load_samples", "value_range", example)


def as_tensor(values: Any) -> Tensor:
    """Tensors, arrays and lists of them as one tensor on the CPU, outside autograd."""
    if isinstance(values, Tensor):
        return values.detach().cpu().as_subclass(Tensor)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values)).detach().cpu()
    return torch.from_numpy(np.array(values))


def as_inputs(values: Any) -> Tensor:
    """Check a batch of images (N, C, H, W) in [0, 1], or of vectors (N, D) in any range."""
    inputs = as_tensor(values)
    if inputs.ndim == 3:
        if len(inputs) not in (1, 3):
            raise XaikitError(
                f"Shape {tuple(inputs.shape)} is not one image (C, H, W). For a batch of grey "
                "images use images[:, None]; for one (H, W, C) image, image.permute(2, 0, 1). "
                + ONLY_IMAGES
            )
        inputs = inputs[None]
    if inputs.ndim not in (2, 4) or not inputs.numel():
        raise XaikitError(
            f"Expected images (N, C, H, W) or vectors (N, D), but got shape {tuple(inputs.shape)}."
            + f" {ONLY_IMAGES}" * (inputs.ndim == 5)
        )
    if inputs.ndim == 4 and inputs.dtype == torch.uint8:
        inputs = inputs / 255
    inputs = inputs if inputs.dtype == torch.float64 else inputs.float()
    low, high = (float(bound) for bound in inputs.aminmax())
    if not np.isfinite([low, high]).all():
        raise XaikitError("The inputs contain NaN or infinity.")
    if inputs.ndim == 2:
        return inputs
    if inputs.shape[1] > 4 and inputs.shape[3] == 3:
        raise XaikitError("The images have their channels last; use images.permute(0, 3, 1, 2).")
    found = f"Images must lie in [0, 1], but these span {low:.3g} to {high:.3g}"
    if low < -1e-3 or 1.001 < high < 4:
        raise XaikitError(
            f"{found}: they look already normalised. Pass them without normalisation, and give "
            "mean and std to wrap_model."
        )
    if high > 1.001:
        raise XaikitError(f"{found}: they look like 0-255 values. Divide them by 255.")
    return inputs
