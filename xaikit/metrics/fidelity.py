"""Does the relevance predict by how much the logit changes? From Captum."""

from typing import Annotated

import torch
from numpy.random import Generator
from torch import Tensor

from xaikit.core.errors import XaikitError
from xaikit.core.maps import choose
from xaikit.core.methods import Range, Seed, metric
from xaikit.core.randomness import generators
from xaikit.model.fills import Fill, filler
from xaikit.model.working import WorkingCopy

AT_ONCE = 64  # perturbed copies of an image in memory


@metric("Infidelity", "lower", "faithfulness", "Yeh et al. 2019, arXiv:1901.09392", passes=50)
def infidelity(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor,
    relevance: Tensor,
    draws: Annotated[int, Range(2, 200, limit=100_000)] = 50,
    patch: Annotated[int | None, Range(1, 112, limit=8192)] = None,
    fill: Fill = "mean",
    seed: Seed = 0,
) -> Tensor:
    """The mean of (b * a random square's summed relevance - the logit's fall when it is removed)².

    The factor b is the one that fits the image best, so neither the relevance's scale nor its
    overall sign counts. By default the square's side is a quarter of the image's.
    """
    from captum import metrics  # slow to import

    shape = relevance.shape[1:]
    side = patch or (max(1, min(shape) // 4) if images.ndim == 4 else 1)
    if side > min(shape):
        raise XaikitError(f"Infidelity needs patch <= {min(shape)}, the side.")

    def score(
        image: Tensor, blank: Tensor, target: Tensor, relevance: Tensor, random: Generator
    ) -> Tensor:
        """To Captum the input is a mask of the pixels that are shown, in all channels."""

        def forward(shown: Tensor) -> Tensor:
            shown = shown.bool().to(image.device)
            frames = choose(shown[:, None] if image.ndim == 3 else shown, image, blank)
            return model.logit(frames, target).cpu().double()

        def perturb(shown: Tensor) -> tuple[Tensor, Tensor]:
            removed = torch.zeros_like(shown)
            for mask in removed:
                corner = random.integers([length - side + 1 for length in shape])
                mask[tuple(slice(start, start + side) for start in corner)] = 1
            return removed, shown - removed

        claimed = relevance[None].cpu().double()
        return metrics.infidelity(
            forward,
            perturb,
            torch.ones_like(claimed),
            claimed,
            n_perturb_samples=draws,
            max_examples_per_batch=min(draws, AT_ONCE),
            normalize=True,
        )

    scores = map(
        score, images, filler(model, images, fill), target, relevance, generators(images, seed)
    )
    return torch.cat(list(scores)).clamp(min=0).to(images)  # a perfect fit may round below 0
