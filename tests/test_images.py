import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import xaikit as xk
from xaikit.core.errors import UnreadableSample
from xaikit.samples.containers import Sample
from xaikit.samples.framing import frame_mask
from xaikit.samples.images import Decoding, as_inputs, decode, size_of

T = Image.Transpose
# How an upright picture is stored under each EXIF orientation.
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


def read(path, shape=(3, 2, 2)):
    return Sample(path).read(shape)[0]


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_photos_are_turned_upright(tmp_path, orientation, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(pixels).transpose(STORED[orientation]).save(path, exif=exif)
    assert np.array_equal(decode(path, 3, Decoding())[0], pixels)
    assert size_of(path) == (6, 4)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("1", 1, "png", (1, 1, 1)),
        ("L", 51, "png", (0.2, 0.2, 0.2)),
        ("I;16", 13107, "png", (0.2, 0.2, 0.2)),
        ("F", 0.25, "tif", (0.25, 0.25, 0.25)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 1, 1)),
        ("RGBA", (255, 0, 0, 0), "png", (1, 1, 1)),
        ("RGBA", (255, 0, 0, 204), "png", (1, 0.2, 0.2)),
        ("LA", (0, 51), "png", (0.8, 0.8, 0.8)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (5, 3), colour).save(path := tmp_path / f"a.{suffix}")
    assert read(path)[:, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert read(path, (1, 4, 6)).shape == (1, 4, 6)


def test_unreadable_files_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("not a picture")
    for name in "cut.jpg", "text.jpg", "absent.jpg":
        with pytest.raises(UnreadableSample, match=name):
            read(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(UnreadableSample, match="more than 175 megapixels"):
        read(path)


def test_masks_are_resized_by_nearest_neighbour():
    resized = frame_mask(np.array([[True, False]]), (2, 1), (2, 4))
    assert resized.tolist() == [[True, True, False, False]] * 2


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.linspace(-2, 2, 48).view(1, 3, 4, 4), "already normalised"),
        (torch.full((1, 3, 4, 4), 200.0), "0-255"),
        (torch.zeros(1, 8, 8, 3), "channels last"),
        (torch.full((1, 3, 4, 4), torch.nan), "NaN"),
        (torch.zeros(5, 4, 4), "not one image"),
    ],
)
def test_wrong_tensors_get_their_cause(images, cause):
    with pytest.raises(xk.XaikitError, match=cause):
        as_inputs(images)


@pytest.mark.slow
def test_real_files_of_every_kind(reference):
    scenes = xk.load_samples(reference / "image_files/exif").images
    assert len(scenes) == 8
    assert (scenes - scenes[0]).abs().mean((1, 2, 3)).max() < 0.01
    others = xk.load_samples(reference / "image_files/pillow", value_range=(0, 4095))
    assert others.images.shape == (17, 3, 224, 224)
    turned, plain = others[["hopper_orientation_6", "hopper.webp"]].images
    assert (turned - plain).abs().mean() < 0.03
