"""Explainers from Captum that estimate each feature's contribution from random draws.

Captum is slow to import, so each imports it when it runs. It draws from the global generators,
so each image is explained alone, under a seed of its own.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from torch import Tensor

from xaikit.core.maps import choose
from xaikit.core.methods import Range, Seed, explainer
from xaikit.core.randomness import generators, global_seed
from xaikit.explainers.needs import input_gradient
from xaikit.model.fills import Baseline, filler
from xaikit.model.working import WorkingCopy

RIBEIRO = "Ribeiro, Singh and Guestrin 2016, arXiv:1602.04938"
LUNDBERG = "Lundberg and Lee 2017, arXiv:1705.07874"
Segments = Annotated[int, Range(2, 200, limit=2000)]
Draws = Annotated[int, Range(2, 2000, limit=100_000)]
AT_ONCE = 32  # noisy copies of an image in memory


@explainer("LIME", "perturbation", RIBEIRO, passes=300)
def lime(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    segments: Segments = 36,
    draws: Draws = 300,
    kernel_width: Annotated[float, Range(0.1, 2, limit=1000)] = 0.25,
    baseline: Baseline = "black",
    seed: Seed = 0,
) -> Tensor:
    """The weights of a linear fit to the logit, as random superpixels are hidden. A draw counts
    more the fewer it hides. Each weight is shared equally among its superpixel's pixels.

    There are about `segments` superpixels (SLIC), or a vector's features, and at least three draws
    for each.
    """
    from captum.attr import Lime
    from captum.attr._core.lime import get_exp_kernel_similarity_function

    def make(forward: Callable) -> Lime:
        similarity = get_exp_kernel_similarity_function("cosine", kernel_width)
        return Lime(forward, LeastSquares(), similarity)

    cases = zip(images, filler(model, images, baseline), target, strict=True)
    return torch.stack([_fit(make, model, *case, segments, draws, seed) for case in cases])


@explainer("Kernel SHAP", "perturbation", LUNDBERG, passes=500)
def kernel_shap(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    segments: Segments = 36,
    draws: Draws = 500,
    baseline: Baseline = "black",
    seed: Seed = 0,
) -> Tensor:
    """The superpixels' Shapley values, estimated by a linear fit like LIME's. Each is shared
    equally among its superpixel's pixels, so the attribution sums to F(x) - F(x')."""
    from captum.attr import KernelShap

    def make(forward: Callable) -> KernelShap:
        method = KernelShap(forward)
        method.interpretable_model = LeastSquares()
        method.inf_weight = 1e12  # of x and x', which the fit must meet exactly
        return method

    cases = zip(images, filler(model, images, baseline), target, strict=True)
    return torch.stack([_fit(make, model, *case, segments, draws, seed) for case in cases])


def superpixels(image: Tensor, segments: int) -> Tensor:
    """The number of each pixel's superpixel (1, H, W), from 0. A vector's features stay apart."""
    from skimage.segmentation import slic

    if image.ndim != 3:
        return torch.arange(image.numel(), device=image.device).view(image.shape)
    colours = image.detach().cpu().numpy()
    numbers = slic(
        colours,
        segments,
        compactness=0.4,  # more gives squarer superpixels
        sigma=1,  # without some blur, a noisy image ends up as a single one
        convert2lab=False,  # so that any number of channels is treated alike
        start_label=0,
        channel_axis=0,
    )
    return torch.as_tensor(numbers, device=image.device)[None]


def _fit(
    make: Callable,
    model: WorkingCopy,
    image: Tensor,
    hidden: Tensor,
    target: Tensor,
    segments: int,
    draws: int,
    seed: int,
) -> Tensor:
    """One image's attribution. To Captum the input is a row of switches, one per superpixel."""
    _, numbers, sizes = superpixels(image, segments).unique(return_inverse=True, return_counts=True)

    def forward(switches: Tensor) -> Tensor:
        shown = switches.to(image.device).bool()[:, numbers]
        return model.logit(choose(shown, image, hidden), target).cpu()

    on = torch.ones(1, len(sizes))
    if len(sizes) == 1:
        weights = forward(on) - forward(0 * on)
    else:
        with global_seed(_seed_for(image, seed)):
            weights = make(forward).attribute(
                on,
                n_samples=max(draws, 3 * len(sizes)),  # fewer would leave the fit ill-determined
                perturbations_per_eval=model.passes.size,
                return_input_shape=False,
            )
    return (weights.to(image) / sizes)[numbers]


class LeastSquares:
    """A weighted linear fit, for Captum. Its own need scikit-learn, and its Lasso gives zeros
    wherever the logit changes little."""

    def fit(self, batches: Iterable[list[Tensor]]) -> None:
        ((switches, logits, weights),) = batches
        x = torch.column_stack([switches, torch.ones(len(switches))]).double()  # with an intercept
        y = (logits - logits[0]).double()  # so that a constant logit gives exact zeros
        root = weights.double().sqrt()[:, None]
        self.solution = torch.linalg.lstsq(root * x, root * y[:, None], driver="gelsd").solution

    def representation(self) -> Tensor:
        return self.solution[:-1, 0]


@explainer("Gradient SHAP", "gradient", LUNDBERG, passes=64, needs=(input_gradient,))
def gradient_shap(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    draws: Annotated[int, Range(1, 128, limit=100_000)] = 32,
    noise: Annotated[float, Range(0, 0.5, limit=100)] = 0.1,
    baseline: Baseline = "black",
    seed: Seed = 0,
) -> Tensor:
    """The mean of (z - x') * the gradient at a random point between the baseline x' and z, where
    z is the image with Gaussian noise of this deviation."""
    from captum.attr import GradientShap

    @torch.enable_grad()
    def gradient(forward: Callable, inputs: tuple[Tensor], target: int, *_: Any) -> tuple[Tensor]:
        points = model.as_input(inputs[0])
        return (model.gradient(points, torch.tensor(target)).cpu(),)

    method = GradientShap(model)
    method.gradient_func = gradient  # the working copy's, which keeps to the batch size
    counts = [min(AT_ONCE, draws - done) for done in range(0, draws, AT_ONCE)]

    def explain(image: Tensor, start: Tensor, target: int) -> Tensor:
        total = torch.zeros_like(image)
        with global_seed(_seed_for(image, seed)):
            for count in counts:
                mean = method.attribute(image[None], start[None], count, float(noise), target)
                total += count * mean[0]
        return total / draws

    starts = filler(model, images, baseline).cpu()  # noise drawn there is the same on any device
    return torch.stack(list(map(explain, images.cpu(), starts, target.tolist()))).to(images)


def _seed_for(image: Tensor, seed: int) -> int:
    return int(generators(image[None], seed)[0].integers(2**32))
