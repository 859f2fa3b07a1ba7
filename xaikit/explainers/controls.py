"""Heatmaps that never look at the model. An explainer that cannot beat them has shown nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.methods import Seed, explainer
from xaikit.core.randomness import random_map
from xaikit.model.working import WorkingCopy


@explainer("Random noise", "control", is_control=True)
def random(model: WorkingCopy, images: Tensor, target: Tensor, seed: Seed = 0) -> Tensor:
    """An independent uniform number in [0, 1] for each pixel."""
    return random_map(images, _blank(images).shape[1:], seed).to(images)


@explainer("Centre blob", "control", is_control=True)
def center(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """A Gaussian in the middle, with a standard deviation of a quarter of the side."""
    size = _as_images(images).shape[2:]
    y, x = ((torch.arange(side).to(images) - (side - 1) / 2) / side for side in size)
    return _blank(images) * torch.exp(-(y[:, None] ** 2 + x**2) / (2 * 0.25**2))


@explainer("Blank sheet", "control", is_control=True)
def uniform(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """1 everywhere."""
    return _blank(images)


@explainer("Edge detector", "control", "Adebayo et al. 2018, arXiv:1810.03292", is_control=True)
def edges(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The strength of the Sobel edges in the grey image."""
    grey = F.pad(_as_images(images).mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    across, down = grey[..., 2:] - grey[..., :-2], grey[..., 2:, :] - grey[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return torch.hypot(across, down).view_as(_blank(images))


def _as_images(images: Tensor) -> Tensor:
    """A vector counts as a grey image of one row."""
    return images if images.ndim == 4 else images[:, None, None]


def _blank(images: Tensor) -> Tensor:
    return torch.ones_like(images[:, :1] if images.ndim == 4 else images)
