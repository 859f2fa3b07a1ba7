"""The user's own methods: functions, which are run on copies, and finished heatmaps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.maps import is_grid_over, upsample
from xaikit.core.methods import Method
from xaikit.core.randomness import digest, global_seed
from xaikit.model.cache import copy_for_user
from xaikit.model.large_jobs import jobs_precision
from xaikit.model.working import WorkingCopy
from xaikit.samples.images import as_tensor

# torch has no error class for tensors on different devices, and says it in many ways.
MIXED_DEVICES = (
    *("same device", "expected device", "should be the same", "device type for generator"),
    "Use Tensor.cpu()",
)


def explain_on_copies(method: Method, model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """Run a user's explainer. If it draws random numbers, seed it image by image."""
    if len(method.inputs) > 3 or len(method.parameters) < 3 and method.inputs:
        raise XaikitError(f"The explainer {method.name} must take (model, images, target).")
    if method.check_model:
        method.check_model(model)
    for setting in method.stacked(images.ndim):
        raise NotApplicable(
            f"{method.name} has {setting} for each image, and cannot tell whose these inputs are. "
            f"Give {setting} that all images share."
        )
    own, settings = copy_for_user(model), _copies(method.arguments, images)
    with global_seed(digest(images)) as has_drawn, _naming_the_device(method, images):
        with jobs_precision(images):
            result = method.function(own, images.clone(), target.clone(), **settings)
        together = fit(result, images, method.name)
        if len(images) == 1 or not has_drawn():
            return together
    singles = zip(images.split(1), target.split(1), strict=True)
    alone = torch.cat([explain_on_copies(method, model, *single) for single in singles])
    if together.any() and not alone.any():
        raise XaikitError(
            f"{method.name} gives a map only for several images together, so an image's map "
            "depends on the other images in its batch. Compare with a fixed baseline instead."
        )
    return alone


def score_on_copies(metric: Method, inputs: dict[str, Any], images: Tensor) -> Any:
    """Run a user's metric."""
    copies = _copies(inputs | metric.chosen, images)
    if "model" in inputs:
        copies["model"] = copy_for_user(inputs["model"])
    with global_seed(digest(images)), _naming_the_device(metric, images):
        return metric.function(**copies)


def _copies(values: dict[str, Any], images: Tensor) -> dict[str, Any]:
    """The values, with each tensor copied to the images' device and, if real, to their dtype."""

    def copied(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(copied, x))
        if not isinstance(x, Tensor):
            return x
        return x.detach().to(images if x.is_floating_point() else images.device, copy=True)

    return {name: copied(value) for name, value in values.items()}


@contextmanager
def _naming_the_device(method: Method, images: Tensor) -> Iterator[None]:
    """Code that was written on a CPU fails on a GPU. Say what to change."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if images.is_cpu or not any(phrase in str(error) for phrase in MIXED_DEVICES):
            raise
        raise XaikitError(
            f"{method.name} mixes tensors on the CPU with the model's, which are on "
            f"{images.device}: {error} Move its own tensors with .to(images.device), call .cpu() "
            "before .numpy(), or compute on the CPU with wrap_model(..., device='cpu')."
        ) from error


def from_heatmaps(source: Any, names: list[str]) -> Method:
    """Heatmaps for these images, from a folder of files named like them or an array in order."""
    if not isinstance(source, Path):
        if len(source) != len(names):
            raise XaikitError(f"Got {len(source)} heatmaps for {len(names)} images.")
        if len(set(names)) < len(names):
            raise XaikitError("An image is listed twice, so its heatmaps could not be told apart.")
        by_name = dict(zip(names, source, strict=True))
        return Method(_stored, "heatmaps", "heatmaps", heatmaps=by_name)
    files = sorted(f for f in source.rglob("*") if f.suffix.lower() in (".npy", ".png", ".tif"))
    maps = {f.relative_to(source).with_suffix("").as_posix(): f for f in files}
    if missing := [name for name in names if name not in maps]:
        raise XaikitError(f"{source} has no heatmap for {missing[0]!r} ({len(missing)} in all).")
    return Method(_stored, source.name, source.name, heatmaps=maps)


def _stored(model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    raise NotApplicable("Stored heatmaps cannot explain other images, classes or models.")


def read_map(source: Any) -> Tensor:
    """One stored heatmap: an array, a .npy file or a grey picture."""
    try:
        if not isinstance(source, Path):
            return as_tensor(source)
        if source.suffix.lower() == ".npy":
            return as_tensor(np.load(source, allow_pickle=False))
        with Image.open(source) as picture:
            if np.ptp(np.array(picture.convert("RGB")), axis=2).any():
                raise ValueError("it is in colour. Save it in grey, or as .npy.")
            return as_tensor(picture.convert("F"))
    except (OSError, ValueError, EOFError) as error:
        raise XaikitError(f"Cannot read the heatmap {source}: {error}") from error


def fit(attribution: Any, images: Tensor, name: str) -> Tensor:
    """The user's attributions as (N, C or 1, H, W), enlarged to the images if smaller."""
    if not isinstance(attribution, Tensor | np.ndarray | list):
        raise XaikitError(f"{name} gave a {type(attribution).__name__}, not attributions.")
    # A plain tensor need not leave its device.
    maps = attribution.detach() if type(attribution) is Tensor else as_tensor(attribution)
    maps = maps.to(images)
    maps = maps[:, None] if maps.ndim == 3 and images.ndim == 4 else maps
    channels = (1, images.shape[1]) if images.ndim == 4 else images.shape[1:]
    if maps.ndim != images.ndim or len(maps) != len(images) or maps.shape[1] not in channels:
        raise XaikitError(
            f"{name} gave attributions of shape {tuple(np.shape(attribution))} for inputs of "
            f"shape {tuple(images.shape)}. Expected (N, H, W) or (N, C, H, W)."
        )
    if maps.shape[2:] == images.shape[2:]:
        return maps
    if not is_grid_over(maps.shape[2:], images.shape[2:]):
        raise XaikitError(
            f"{name} gave attributions of shape {tuple(np.shape(attribution))}, which is no grid "
            f"over images of shape {tuple(images.shape)}. Arrange tokens as rows and columns, and "
            "sum over the channels; or resize the maps as the images were resized."
        )
    return upsample(maps, images)
