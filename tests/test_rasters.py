"""Images that are deeper than 8 bits, or have other bands than a photo."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import xaikit as xk
from xaikit.core.errors import UnreadableSample
from xaikit.samples.images import Decoding, decode, size_of

HEIGHT, WIDTH = 10, 14


def noise(bands, top, dtype=np.uint16):
    return np.random.default_rng(0).integers(0, top + 1, (HEIGHT, WIDTH, bands)).astype(dtype)


def read(path, channels, **options):
    """The first image as (height, width, channels)."""
    sample = next(xk.load_samples(path, **options).items())
    return sample.read((channels, HEIGHT, WIDTH))[0].permute(1, 2, 0).numpy()


def write_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    kind = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    head = chunk(b"IHDR" + struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, kind, 0, 0, 0))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")
    )


def write_lzw(path, values):
    Image.fromarray(values.squeeze()).save(path, compression="tiff_lzw")


def write_planes(path, values):
    planes = values.transpose(2, 0, 1)
    tifffile.imwrite(path, planes, photometric="minisblack", planarconfig="separate", byteorder=">")


def write_pages(path, values):
    tifffile.imwrite(path, values.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})


@pytest.mark.parametrize(
    ("name", "write", "bands"),
    [
        ("a.png", write_png, 1),
        ("a.png", write_png, 3),
        ("a.png", write_png, 4),
        ("a.tif", write_lzw, 1),
        ("a.tif", write_planes, 5),
        ("a.tif", write_pages, 2),
        *(("a.tif", tifffile.imwrite, bands) for bands in (1, 3, 4, 6)),
    ],
)
def test_twelve_bits_are_asked_for_and_then_kept(tmp_path, name, write, bands):
    write(path := tmp_path / name, values := noise(bands, 4000))
    found = rf"{name} have values from \d+ to [34]\d+,.*value_range=\(0, 4095\)"
    with pytest.raises(xk.XaikitError, match=found):
        xk.load_samples(tmp_path)
    assert read(path, bands, value_range=(0, 4095)) == pytest.approx(values / 4095, abs=1e-6)
    assert size_of(path) == (WIDTH, HEIGHT)


def test_sixteen_bit_colour_as_opencv_writes_it(tmp_path):
    cv2 = pytest.importorskip("cv2")
    values = noise(3, 65535)
    for path in tmp_path / "a.png", tmp_path / "lzw.tif":
        cv2.imwrite(str(path), values[..., ::-1])
        assert read(path, 3) == pytest.approx(values / 65535, abs=1e-6)


@pytest.mark.parametrize("bands", [1, 3])
def test_deep_transparency_is_white(tmp_path, bands):
    values, alpha = noise(bands, 4095), noise(1, 3).clip(0, 1) * np.uint16(65535)
    write_png(path := tmp_path / "a.png", np.dstack([values, alpha]))
    expected = np.where(alpha, values / 4095, 1)
    assert read(path, bands, value_range=(0, 4095)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("values", "white"),
    [
        (noise(1, 65535), 65535),
        (noise(1, 65535, np.int32), 65535),
        (noise(1, 40) * np.uint16(257), 65535),
        (noise(1, 100, np.float64) / 200, 1),
        (noise(1, 100, np.float32) / 100, 1),
    ],
)
def test_a_range_that_the_values_show_needs_no_argument(tmp_path, values, white):
    tifffile.imwrite(path := tmp_path / "a.tif", values.squeeze())
    assert read(path, values.shape[2]) == pytest.approx(values / white, abs=1e-6)


def with_one(values, value):
    values[0, 0] = value
    return values


@pytest.mark.parametrize(
    "values",
    [
        with_one(noise(1, 4095), 60_000),  # a hot pixel
        np.where(noise(1, 1), np.uint16(65535), noise(1, 4095)),  # no data
        noise(1, 3000) + np.uint16(31744),  # Hounsfield units with an offset
        noise(1, 3000, np.int16) - np.int16(1024),
        noise(1, 255, np.float32),
        noise(1, 255, np.int32),
    ],
)
def test_any_other_range_is_asked_for(tmp_path, values):
    tifffile.imwrite(path := tmp_path / "a.tif", values.squeeze())
    for images in path, [Image.fromarray(values.squeeze())]:
        with pytest.raises(xk.XaikitError, match=f"from {values.min():g} to .*value_range="):
            xk.load_samples(images)
    window = ((values.astype(float) + 160) / 400).clip(0, 1)
    assert read(path, 1, value_range=(-160, 240)) == pytest.approx(window, abs=1e-6)


def test_a_dark_image_has_the_range_of_its_set(tmp_path):
    for name, top in ("a", 3000), ("b", 65535), ("c", 65535):
        write_png(tmp_path / f"{name}.png", noise(1, top))
    assert read(tmp_path, 1) == pytest.approx(noise(1, 3000) / 65535, abs=1e-6)


def test_a_pgm_file_declares_its_range(tmp_path):
    values = noise(1, 900)
    data = f"P5 {WIDTH} {HEIGHT} 4095\n".encode() + values.astype(">u2").tobytes()
    (path := tmp_path / "a.pgm").write_bytes(data)
    assert read(path, 1) == pytest.approx(values / 4095, abs=1 / 65535)


def test_the_range_is_for_deep_images_only(tmp_path):
    Image.new("L", (WIDTH, HEIGHT), 51).save(tmp_path / "a.png")
    with pytest.raises(xk.XaikitError, match="not 8-bit"):
        xk.load_samples(tmp_path, value_range=(0, 4095))
    write_png(tmp_path / "b.png", noise(1, 4095))
    assert read(tmp_path, 1, value_range=(0, 4095)) == pytest.approx(0.2)
    for wrong in 4095, (9, 1), (0, np.nan), "abc":
        with pytest.raises(xk.XaikitError, match="value_range is .black, white"):
            xk.load_samples(tmp_path, value_range=wrong)


def test_a_datasets_tensors_take_the_range_and_the_bands():
    images = torch.arange(96).view(2, 3, 4, 4)
    samples = xk.load_samples(TensorDataset(images), value_range=(0, 100), bands=[2])
    assert torch.allclose(samples.images, images[:, 2:] / 100)


def test_a_negative_is_turned_round(tmp_path):
    values = noise(1, 4095)
    tifffile.imwrite(path := tmp_path / "a.tif", values.squeeze(), photometric="miniswhite")
    assert read(path, 1, value_range=(0, 4095)) == pytest.approx(1 - values / 4095, abs=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_are_turned_upright_as_pillow_turns_photos(tmp_path, orientation):
    values, tags = noise(4, 255, np.uint8), [(274, "H", 1, orientation)]
    values = values.swapaxes(0, 1) if orientation > 4 else values
    tifffile.imwrite(bands := tmp_path / "bands.tif", values, extratags=tags)
    tifffile.imwrite(photo := tmp_path / "photo.tif", values[..., :3], extratags=tags)
    assert size_of(bands) == (WIDTH, HEIGHT)
    assert np.array_equal(read(bands, 4)[..., :3], read(photo, 3))


@pytest.mark.parametrize("write", [tifffile.imwrite, write_lzw, write_planes])
def test_a_fourth_band_is_not_taken_for_alpha(tmp_path, write):
    write(path := tmp_path / "a.tif", values := noise(4, 255, np.uint8))
    assert read(path, 4) == pytest.approx(values / 255)
    with pytest.raises(UnreadableSample, match=r"4 bands, but the model takes 3.*bands=\[0, 1, 2"):
        read(path, 3)
    assert read(path, 3, bands=[3, 0, 1]) == pytest.approx(values[..., [3, 0, 1]] / 255)
    with pytest.raises(UnreadableSample, match="no band 4"):
        read(path, 1, bands=[4])


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_alpha_is_not_taken_for_a_band(tmp_path, name):
    values, alpha = noise(3, 255, np.uint8), noise(1, 1, np.uint8) * np.uint8(255)
    Image.fromarray(np.dstack([values, alpha])).save(path := tmp_path / name)
    assert read(path, 3) == pytest.approx(np.where(alpha, values / 255, 1))
    with pytest.raises(UnreadableSample, match="3 bands and transparency, but the model takes 4"):
        read(path, 4)
    assert read(path, 4, bands=range(4)) == pytest.approx(np.dstack([values, alpha]) / 255)


def test_what_is_no_single_image_is_named(tmp_path):
    volume = noise(5, 255, np.uint8).transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "b.tif", np.full((4, 4), np.nan, np.float32))
    (tmp_path / "c.tif").write_bytes((tmp_path / "b.tif").read_bytes()[:30])
    for name, cause in ("a", "stack of pictures"), ("b", "NaN"), ("c", "Cannot read the image c"):
        with pytest.raises(UnreadableSample, match=cause):
            decode(tmp_path / f"{name}.tif", 3, Decoding())


def test_bands_reach_the_model_and_can_be_shown(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values := noise(6, 10_000))
    samples = xk.load_samples(tmp_path, value_range=(0, 10_000))
    net = nn.Sequential(nn.Conv2d(6, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = xk.wrap_model(net, mean=0, std=1, size=(HEIGHT, WIDTH))
    (image,) = xk.explain(model, samples, "saliency").images
    assert image.permute(1, 2, 0).numpy() == pytest.approx(values / 10_000, abs=1e-6)
    assert samples.images.shape == (1, 6, 224, 224)
    assert xk.show(samples).axes[0].images[0].get_array().shape == (224, 224, 3)
