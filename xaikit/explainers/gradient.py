"""Explainers made of the plain gradient. They depend on the model's function alone."""

from functools import cache, reduce
from typing import Annotated

import torch
from torch import Tensor

from xaikit.core.methods import Range, Seed, explainer
from xaikit.core.randomness import noise_like
from xaikit.explainers.needs import input_gradient
from xaikit.model.fills import Baseline, filler
from xaikit.model.working import WorkingCopy

SIMONYAN = "Simonyan, Vedaldi and Zisserman 2014, arXiv:1312.6034"
SUNDARARAJAN = "Sundararajan, Taly and Yan 2017, arXiv:1703.01365"


@explainer("Saliency", "gradient", SIMONYAN, passes=2, needs=(input_gradient,))
def saliency(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The gradient dF/dx of the target's logit, with its sign."""
    return model.gradient(images, target)


@explainer(
    "Input × gradient",
    "gradient",
    "Shrikumar et al. 2016, arXiv:1605.01713",
    passes=2,
    needs=(input_gradient,),
)
def input_x_gradient(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """x * dF/dx."""
    return images * model.gradient(images, target)


@explainer("Integrated Gradients", "gradient", SUNDARARAJAN, passes=64, needs=(input_gradient,))
def integrated_gradients(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    steps: Annotated[int, Range(1, 128, limit=8192)] = 32,
    baseline: Baseline = "black",
) -> Tensor:
    """(x - x') * the mean gradient on the straight path from the baseline x' to x."""
    start = filler(model, images, baseline)
    alphas, weights = quadrature(steps)
    path = (start.lerp(images, alpha) for alpha in alphas)
    gradients = model.each(model.gradient, path, target)
    mean = sum(weight * gradient for weight, gradient in zip(weights, gradients, strict=True))
    return (images - start) * mean


@cache
def quadrature(steps: int) -> list[list[float]]:
    """Gauss-Legendre points and weights on [0, 1]."""
    from scipy.special import roots_sh_legendre

    return [values.tolist() for values in roots_sh_legendre(steps)]


@explainer(
    "SmoothGrad",
    "gradient",
    "Smilkov et al. 2017, arXiv:1706.03825",
    passes=64,
    needs=(input_gradient,),
)
def smoothgrad(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    draws: Annotated[int, Range(1, 128, limit=100_000)] = 32,
    noise: Annotated[float, Range(0, 0.5, limit=100)] = 0.15,
    seed: Seed = 0,
) -> Tensor:
    """The mean gradient over copies of the image with Gaussian noise of this deviation."""
    normals = noise_like(images, "normal", draws, seed)
    noisy = (images.add(normal, alpha=noise) for normal in normals)
    return reduce(torch.add, model.each(model.gradient, noisy, target)) / draws
