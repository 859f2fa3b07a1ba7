"""What the readers share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes
from PIL import Image, ImageDraw

from xaikit.core.errors import XaikitError
from xaikit.samples.containers import Annotation, Box, Label

MAX_BYTES = 1_000_000_000  # COCO's largest instances file has about half as many
MAX_BYTES_PER_IMAGE = 20_000_000


@dataclass(frozen=True)
class Fractions:
    """x, y, x, y, ... as fractions of the photo: two corners of a box, or those of a polygon."""

    points: tuple[float, ...]
    label: Label = None

    def draw(self, width: int, height: int) -> np.ndarray:
        points = np.reshape(self.points, (-1, 2)) * (width, height)
        if len(points) == 2:
            return Box(*points.ravel()).draw(width, height)
        Box(*points.min(0), *points.max(0)).check(width, height)
        canvas = Image.new("1", (width, height))
        ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=1)
        return np.array(canvas)


def largest_first(objects: Iterable[tuple[float, Annotation]]) -> tuple[Annotation, ...]:
    """The objects out of (area, object) pairs."""
    return tuple(item for _, item in sorted(objects, key=lambda pair: -pair[0]))


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise XaikitError(f"{path} is larger than the limit of {limit // 10**6:,} MB.")
    return path.read_bytes()


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    text = from_bytes(read_bytes(path, limit), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise XaikitError(f"{path} is not text that can be read. Save it as UTF-8.")
    return str(text)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Name the file in whatever goes wrong while it is taken apart."""
    try:
        yield
    except XaikitError:
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise XaikitError(f"Cannot read {path} as {kind}: {reason}") from error
