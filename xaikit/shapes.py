"""A generated task whose ground truth is exact, and a small network for it."""

from collections import OrderedDict
from functools import partial
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from xaikit.core.errors import XaikitError
from xaikit.samples.containers import Pixels, Sample, Samples

CLASSES = ("circle", "square", "triangle", "cross")
SIDE = 64
TAG = (slice(1, 9), slice(1, 9))  # the rows and columns of the planted shortcut
TAG_COLOURS = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0))


def make_shapes(
    count: int = 200, seed: int = 0, shortcut: bool | Literal["wrong"] = False
) -> Samples:
    """Images of one shape each, among scribbles on a textured background, with exact masks.

    `shortcut=True` plants a tag in the top-left corner whose colour gives the class away;
    `"wrong"` plants another class's tag. The rest of the picture is the same in all three cases.
    """
    if count < 1 or shortcut not in (False, True, "wrong"):
        raise XaikitError("make_shapes needs count >= 1, and shortcut True, False or 'wrong'.")
    names = [f"shape_{index:04d}" for index in range(count)]
    return Samples.lazy(names, partial(_draw, seed, shortcut), CLASSES)


def _draw(seed: int, shortcut: bool | str, index: int) -> Sample:
    rng = np.random.default_rng([seed, index])
    label = index % len(CLASSES)
    ground = rng.uniform(0.25, 0.75, 3)
    image = ground + _texture(rng)

    for _ in range(rng.integers(2, 5)):
        scribble = Image.new("1", (SIDE, SIDE))
        points = rng.uniform(0, SIDE, 2) + rng.uniform(-9, 9, (3, 2))
        ImageDraw.Draw(scribble).line(points.ravel().tolist(), fill=1, width=2)
        image[np.array(scribble)] = _colour(rng, ground)

    mask = _outline(rng, CLASSES[label])
    image[mask] = _colour(rng, ground)
    image += rng.normal(0, 0.02, image.shape)
    if shortcut:
        offset = rng.integers(1, len(CLASSES)) if shortcut == "wrong" else 0
        image[TAG] = TAG_COLOURS[(label + offset) % len(CLASSES)]
    pixels = torch.from_numpy(image.clip(0, 1)).float().permute(2, 0, 1).contiguous()
    return Sample(pixels, label, (Pixels(mask, label),))


def _texture(rng: np.random.Generator) -> np.ndarray:
    """Three coloured waves."""
    y, x = np.mgrid[:SIDE, :SIDE]
    waves = [np.sin(a * x + b * y + 20 * c) for a, b, c in rng.uniform(-0.6, 0.6, (3, 3))]
    return np.stack(waves, axis=-1) @ rng.uniform(-0.07, 0.07, (3, 3))


def _colour(rng: np.random.Generator, ground: np.ndarray) -> np.ndarray:
    """A colour that stands out from the background."""
    while True:
        colour = rng.uniform(0.05, 0.95, 3)
        if np.linalg.norm(colour - ground) >= 0.45:
            return colour


def _outline(rng: np.random.Generator, shape: str) -> np.ndarray:
    """The shape's pixels, at a random place, size and angle, clear of the tag."""
    radius, angle = rng.uniform(9, 14), rng.uniform(0, 2 * np.pi)
    while True:
        centre = rng.uniform(radius + 1, SIDE - radius - 2, 2)
        if np.hypot(*(centre - 9)) >= radius + 1:  # (9, 9) is the tag's inner corner
            break
    y, x = (np.mgrid[:SIDE, :SIDE] - centre[:, None, None]) / radius
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    long, short = np.maximum(abs(u), abs(v)), np.minimum(abs(u), abs(v))
    return {
        "circle": u**2 + v**2 < 0.75,
        "square": long < 0.7,
        "triangle": (v > -0.5) & (v < 1 - np.sqrt(3) * abs(u)),
        "cross": (long < 0.95) & (short < 0.28),
    }[shape]


def shapes_network() -> nn.Sequential:
    """An untrained VGG-style network: four stages of convolution, BatchNorm and ReLU."""
    layers: dict[str, nn.Module] = {}
    channels = 3
    for number, widths in enumerate([(16,), (24, 24), (48, 48), (64,)], start=1):
        stage: list[nn.Module] = [nn.MaxPool2d(2)] if number > 1 else []
        for width in widths:
            stage += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        layers[f"stage{number}"] = nn.Sequential(*stage)
    layers["pool"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["classifier"] = nn.Linear(channels, len(CLASSES))
    return nn.Sequential(OrderedDict(layers))
