"""What stands in for the parts of an image that are taken away."""

from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.maps import image_size
from xaikit.model.wrapper import Model

Fill = Literal["black", "mean", "blur", "light_blur"]
Baseline = Fill | float | Tensor


def filler(model: Model, images: Tensor, fill: Baseline) -> Tensor:
    """The images with everything taken away.

    "mean" is the colour that the model's normalisation turns into zero or, if the model has no
    normalisation, each image's own mean. A number or a tensor is used as it is.
    """
    if not isinstance(fill, str | None):
        values = torch.as_tensor(fill).detach().to(images)
        if values.ndim == images.ndim and len(values) > 1 or not _fits(values, images):
            raise XaikitError(
                f"A baseline is a number or one input, of shape {tuple(images.shape[1:])}; "
                f"this one has shape {tuple(values.shape)}."
            )
        return values.expand_as(images)
    if fill == "black":
        return torch.zeros_like(images)
    if fill == "blur":
        return blur(images)
    if fill == "light_blur":
        mean = filler(model, images, "mean")  # the colour beyond the border
        return mean + light_blur(images - mean)
    if fill != "mean":
        raise XaikitError(unknown("fill", fill, get_args(Fill)))
    if model.mean.any() or images.ndim == 2:
        return model.mean.to(images).view(-1, *[1] * (images.ndim - 2)).expand_as(images)
    return images.mean((2, 3), keepdim=True).expand_as(images)


def _fits(values: Tensor, images: Tensor) -> bool:
    sizes = zip(reversed(values.shape), reversed(images.shape), strict=False)
    return values.ndim <= images.ndim and all(a in (1, b) for a, b in sizes)


def blur(images: Tensor) -> Tensor:
    """A Gaussian blur whose standard deviation is 10 pixels in 224."""
    sigma = min(image_size(images)) * 10 / 224

    def weights(length: int) -> Tensor:
        position = torch.arange(length).to(images)
        near = torch.exp(-((position[:, None] - position) ** 2) / (2 * sigma**2))
        near = near.where(near > 1e-8, 0)  # denormal numbers are slow
        return near / near.sum(1, keepdim=True)

    rows, columns = weights(images.shape[2]), weights(images.shape[3]).T
    return torch.stack([rows @ image @ columns for image in images])


def light_blur(images: Tensor) -> Tensor:
    """RISE's blur: a Gaussian with a deviation of 5 pixels, reflected to fit into 11 x 11."""
    from scipy.ndimage import gaussian_filter1d

    size, weights = image_size(images), images.new_tensor(gaussian_filter1d(np.eye(11)[5], 5))
    kernel = torch.outer(weights, weights)[None, None]
    return F.conv2d(images.reshape(-1, 1, *size), kernel, padding=5).view(images.shape)


def explanation_map(
    model: Model,
    images: Tensor,
    heatmap: Tensor,
    fill: Baseline = "black",
    complement: bool = False,
) -> Tensor:
    """E = L * I + (1 - L) * fill. The complement uses 1 - L, and so hides what L highlights."""
    keep = 1 - heatmap if complement else heatmap
    keep = keep[:, None] if images.ndim == 4 else keep  # a vector has no channels
    return filler(model, images, fill).lerp(images, keep.to(images))
