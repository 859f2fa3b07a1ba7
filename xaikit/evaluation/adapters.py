"""Methods from elsewhere: the user's functions, Captum's classes, and finished heatmaps."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.maps import upsample
from xaikit.core.methods import Method
from xaikit.core.randomness import digest, global_seed
from xaikit.explainers.features import last_stage
from xaikit.model.cache import copy_for_user
from xaikit.model.working import WorkingCopy
from xaikit.samples.images import as_tensor


def explain_on_copies(method: Method, model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """Run a user's explainer. If it draws random numbers, seed it image by image."""
    if len(method.inputs) > 3 or len(method.parameters) < 3 and method.inputs:
        raise XaikitError(f"The explainer {method.name} must take (model, images, target).")
    own = copy_for_user(model)
    with global_seed(digest(images)) as has_drawn:
        result = method.function(own, images.clone(), target.clone(), **method.chosen)
        if len(images) == 1 or not has_drawn():
            return fit(result, images, method.name)
    singles = zip(images.split(1), target.split(1), strict=True)
    return torch.cat([explain_on_copies(method, model, *single) for single in singles])


def score_on_copies(metric: Method, inputs: dict[str, Any], images: Tensor) -> Any:
    """Run a user's metric."""
    copies = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    if "model" in copies:
        copies["model"] = copy_for_user(inputs["model"])
    with global_seed(digest(images)):
        return metric.function(**copies, **metric.chosen)


def from_captum(kind: Any, options: dict[str, Any]) -> Method:
    """A Captum attribution class as an explainer. `options` go to its `attribute` method."""
    if not isinstance(kind, type):
        raise XaikitError(f"Pass Captum's class {type(kind).__name__}, not an object of it.")
    parameters = inspect.signature(kind.attribute).parameters  # type: ignore[attr-defined]
    if "n_steps" in parameters:  # the axiom checks ask for it
        options = {"n_steps": parameters["n_steps"].default} | options
    return Method(partial(_captum, kind), kind.__name__, kind.__name__, chosen=options)


def _captum(kind: type, model: WorkingCopy, images: Tensor, target: Tensor, **options: Any) -> Any:
    arguments = {}
    if "layer" in inspect.signature(kind).parameters:
        layer = options.pop("layer", None) or last_stage(model)
        if layer not in dict(model.net.named_modules()):
            raise XaikitError(f"Name one of the model's modules for Captum, not {layer!r}.")
        arguments["layer"] = model.net.get_submodule(layer)
    return kind(model, **arguments).attribute(images.requires_grad_(), target=target, **options)


def from_heatmaps(source: Any, names: list[str]) -> Method:
    """Heatmaps for these images, from a folder of files named like them or an array in order."""
    if not isinstance(source, Path):
        if len(source) != len(names):
            raise XaikitError(f"Got {len(source)} heatmaps for {len(names)} images.")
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
    maps = as_tensor(attribution).to(images)
    maps = maps[:, None] if maps.ndim == 3 and images.ndim == 4 else maps
    channels = (1, images.shape[1]) if images.ndim == 4 else images.shape[1:]
    if maps.ndim != images.ndim or len(maps) != len(images) or maps.shape[1] not in channels:
        raise XaikitError(
            f"{name} gave attributions of shape {tuple(np.shape(attribution))} for inputs of "
            f"shape {tuple(images.shape)}. Expected (N, H, W) or (N, C, H, W)."
        )
    return maps if maps.shape[2:] == images.shape[2:] else upsample(maps, images)
