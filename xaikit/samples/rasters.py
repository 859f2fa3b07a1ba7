"""Opening image files, and reading the numbers in them as they are stored."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from xaikit.core.errors import UnreadableSample

Photo = Path | io.BytesIO | Image.Image
MAX_PIXELS = 175_000_000  # just under Pillow's own limit
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # the EXIF tag, and its values for a quarter turn
# Some of these cannot be decoded. They are listed so that such photos are named, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".jp2", ".avif", ".heic", ".heif", ".jxl", ".dcm", ".dng"),
)


class NamedBytes(io.BytesIO):
    """A file's bytes, which go by its name."""

    def __init__(self, content: bytes = b"", name: str = "") -> None:
        super().__init__(content)
        self.name = name

    def __str__(self) -> str:
        return self.name


class Header(NamedTuple):
    """What is known of an image without decoding it."""

    size: tuple[int, int]  # upright
    is_deep: bool  # its values are not bytes
    is_plain: bool  # it is an ordinary 8-bit picture, in grey or in colour


class Raster(NamedTuple):
    """An upright image's values, (height, width, bands)."""

    values: np.ndarray
    has_alpha: bool = False  # the file calls the last band transparency
    white: int | None = None  # the top of the range, if the file declares one
    is_tiff: bool = False
    is_negative: bool = False  # 0 is white


def read_header(source: Photo) -> Header:
    with _tiff_series(source) as series:
        if series is not None and not _is_plain(series):
            height, width, _ = (series.shape[axis] if axis >= 0 else 1 for axis in _axes(series))
            turned = series.keyframe.tags.valueof(ORIENTATION) in SIDEWAYS
            size = (height, width) if turned else (width, height)
            return Header(size, series.dtype != np.uint8, False)
    with opened(source) as photo:
        # PNG's own getexif would decode the picture, and a TIFF reports its upright size anyway.
        turned = photo.format != "TIFF" and Image.Image.getexif(photo).get(ORIENTATION) in SIDEWAYS
        is_deep = _is_deep(photo, source)
        return Header((photo.height, photo.width) if turned else photo.size, is_deep, not is_deep)


def read_plain(source: Photo) -> Image.Image | None:
    """The upright picture, if it is an ordinary one of 8 bits."""
    with _tiff_series(source) as series:
        if series is not None and not _is_plain(series):
            return None
    with opened(source) as photo:
        return None if _is_deep(photo, source) else ImageOps.exif_transpose(photo)


def read_raster(source: Photo) -> Raster:
    with _tiff_series(source) as series:
        if series is None or _is_plain(series):
            return _from_pillow(source)
        page = series.keyframe
        alphas = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        return Raster(
            _tiff_values(series, source),
            has_alpha=len(page.extrasamples) == 1 and page.extrasamples[0] in alphas,
            white=2**page.bitspersample - 1 if page.bitspersample % 8 else None,
            is_tiff=True,
            is_negative=page.photometric == PHOTOMETRIC.MINISWHITE,
        )


@contextmanager
def opened(source: Photo) -> Iterator[Image.Image]:
    """The picture with only its header read."""
    with _naming_errors(source):
        if isinstance(source, Image.Image):
            yield source
            return
        formats = [kind for end, kind in Image.registered_extensions().items() if end in SUFFIXES]
        with Image.open(_own_file(source), formats=formats) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture


def name_of(source: Photo) -> str:
    if isinstance(source, Image.Image):
        return f"of {source.width} x {source.height}"
    return source.name if isinstance(source, Path) else str(source)


@contextmanager
def _naming_errors(source: Photo) -> Iterator[None]:
    """Whatever is wrong with the file is an UnreadableSample."""
    cannot = f"Cannot read the image {name_of(source)}"
    try:
        yield
    except (UnreadableSample, MemoryError):
        raise
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise UnreadableSample(f"{cannot}: it has more than {limit}. Scale it down.") from None
    except Image.UnidentifiedImageError:
        advice = "It is damaged, or must be saved as JPEG, PNG, WebP or TIFF."
        raise UnreadableSample(f"{cannot}. {advice}") from None
    except Exception as error:  # on a damaged file, decoders raise errors of every type
        raise UnreadableSample(f"{cannot}: {getattr(error, 'strerror', None) or error}") from error


def _from_pillow(source: Photo) -> Raster:
    with opened(source) as photo:
        if _is_16_bit_colour(photo, source):
            return _read_16_bit_colour(source)
        # Pillow stretches a PGM file's declared range to 16 bits.
        is_stretched = any(x[0].startswith("ppm") for x in getattr(photo, "tile", ()))
        photo = ImageOps.exif_transpose(photo)
        has_alpha = photo.has_transparency_data
        if not photo.mode.startswith(("I", "F")):
            mode = "L" if photo.mode in ("1", "L", "LA") else "RGB"
            return Raster(np.atleast_3d(np.array(photo.convert(mode + "A" * has_alpha))), has_alpha)
        values = np.atleast_3d(np.array(photo))
        if has_alpha:  # one value stands for clear
            values = np.dstack([values, (values != photo.info["transparency"]) * np.uint16(65535)])
        return Raster(values, has_alpha, 65535 if is_stretched else None)


def _is_deep(photo: Image.Image, source: Photo) -> bool:
    return photo.mode.startswith(("I", "F")) or _is_16_bit_colour(photo, source)


def _is_16_bit_colour(photo: Any, source: Photo) -> bool:
    """Pillow keeps only the high byte of 16-bit colour."""
    return photo is not source and bool(re.search(r"(RGBA?|LA);16[BLN]", str(photo.tile[:1])))


def _read_16_bit_colour(source: Photo) -> Raster:
    """Decoded twice: told that the bytes are in the other order, Pillow keeps the low ones."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with opened(source) as photo:
        high = np.asarray(ImageOps.exif_transpose(photo), np.uint16)
    with opened(source) as photo:
        file: Any = photo
        (tile,) = file.tile
        layout, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        is_grey = layout.startswith("LA")  # its four bytes fit in an RGBA pixel
        layout = "RGBA" if is_grey else layout[:-1] + other_order[layout[-1]]
        file.tile = [tile._replace(args=(layout, *rest) if rest else layout)]
        low = np.asarray(ImageOps.exif_transpose(photo))
    values = high[..., [0, 3]] * 256 + low[..., [1, 3]] if is_grey else high * 256 + low
    return Raster(values, has_alpha=values.shape[2] != 3)


@contextmanager
def _tiff_series(source: Photo) -> Iterator[Any]:
    """A TIFF's main image with only its header read, or None for any other file."""
    with _naming_errors(source):
        if isinstance(source, Image.Image) or _first_bytes(source) not in (b"II", b"MM"):
            yield None
            return
        with TiffFile(_own_file(source)) as tiff:
            yield tiff.series[0]


def _own_file(source: Path | io.BytesIO) -> Path | io.BytesIO:
    """Threads that read one file in memory must not share its position."""
    return source if isinstance(source, Path) else io.BytesIO(source.getvalue())


def _first_bytes(source: Path | io.BytesIO) -> bytes:
    if isinstance(source, io.BytesIO):
        return source.getvalue()[:2]
    with open(source, "rb") as file:
        return file.read(2)


def _is_plain(series: Any) -> bool:
    """Premultiplied alpha is certain, but writers mark any fourth band as the other kind."""
    page = series.keyframe
    has_more = series.size > page.size or page.extrasamples not in ((), (EXTRASAMPLE.ASSOCALPHA,))
    return series.dtype in (bool, np.uint8) and not has_more


def _axes(series: Any) -> tuple[int, int, int]:
    """Which of the series' axes are the rows, the columns and the bands; -1 if it has no bands."""
    axes, shape = series.axes, series.shape
    others = [i for i, axis in enumerate(axes) if axis not in "YX" and shape[i] > 1]
    if len(others) > 1 or any(axes[i] in "ZT" for i in others):
        raise ValueError(f"it is a stack of pictures, of shape {shape}. Save each as a file.")
    if series.keyframe.photometric > PHOTOMETRIC.RGB:
        raise ValueError("its colours must be saved as RGB or as bands.")
    if series.size > 4 * MAX_PIXELS or series.sizes["height"] * series.sizes["width"] > MAX_PIXELS:
        raise Image.DecompressionBombError
    if axes == "QYX" and shape[2] < shape[0]:  # a bare array (H, W, bands), which has no named axes
        return 0, 1, 2
    return axes.index("Y"), axes.index("X"), others[0] if others else -1


def _tiff_values(series: Any, source: Photo) -> np.ndarray:
    """Without imagecodecs, tifffile lacks LZW and others. Pillow has them, for up to four bands."""
    try:
        return _from_tifffile(series)
    except (ValueError, NotImplementedError, ImportError) as error:
        if "imagecodecs" not in str(error):
            raise
    page = series.keyframe
    with suppress(UnreadableSample):
        values = _from_pillow(source).values
        is_contiguous = page.samplesperpixel == 1 or page.planarconfig == PLANARCONFIG.CONTIG
        if values.size == series.size and is_contiguous:
            return values.astype(series.dtype)
    raise ValueError("its compression needs another package: pip install imagecodecs.")


def _from_tifffile(series: Any) -> np.ndarray:
    rows, columns, bands = _axes(series)
    values = np.moveaxis(series.asarray()[..., None], (rows, columns, bands), (0, 1, 2))
    values = values.reshape(values.shape[:3])
    orientation = series.keyframe.tags.valueof(ORIENTATION)
    values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
