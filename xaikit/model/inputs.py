"""The shape of a model's input."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from xaikit.core.errors import Remedy, XaikitError
from xaikit.core.isolation import Intercept, private_copy, trial_run
from xaikit.core.randomness import global_seed, probe
from xaikit.graph.layers import CONVOLUTIONS
from xaikit.model.wrapper import IMAGENET, Model
from xaikit.samples.images import ONLY_IMAGES, Shape

TRIED_SIDES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 48, 16, 8, 24, 20, 12, 10, 6, 4)
TORCHVISION_HEADS = ("fc", "classifier", "head", "heads", "AuxLogits", "aux1", "aux2")


def photo_shape(model: Model) -> Shape:
    """The shape that photos are given. Asks for what the model does not say about them."""
    size = model.size or (None if model.transform else _torchvision_size(model.net))
    missing: dict[str, Any] = {} if size else {"size": 224}
    if not model.has_statistics:
        is_rgb = accepted_shape(model, size)[0] == 3
        missing |= IMAGENET if is_rgb else {"mean": 0.5, "std": 0.25}
    if missing:
        what = ["at which size it takes photos"] * (not size)
        what += ["how photos are normalised for it"] * (not model.has_statistics)
        (argument, example), *others = missing.items()
        raise XaikitError(
            f"{model.name} does not say {', or '.join(what)}. Give wrap_model your validation "
            "transform, as transform=val_transform, or state the values used in training. "
            + "A mean of 0 and a std of 1 mean no normalisation. " * (not model.has_statistics)
            + "Those shown are only examples.",
            Remedy("Put in yours", "wrap_model", argument, example, dict(others)),
        )
    return accepted_shape(model, size)


def accepted_shape(model: Model, size: Shape | None = None) -> Shape:
    """A shape of input that the model runs on, at this size or its own if either is known.

    Otherwise any will do, so this only serves work that does not depend on the size.
    """
    size = size or model.size
    layers = list(model.net.modules())
    convolutions: list[Any] = [layer for layer in layers if isinstance(layer, CONVOLUTIONS)]
    widths = [layer.in_features for layer in layers if isinstance(layer, nn.Linear)]
    channels = [conv.in_channels for conv in convolutions] or [3, 1]
    channels = list(dict.fromkeys([3] * (3 in channels) + channels[:1] + sorted(channels)[:2]))
    dims = len(convolutions[0].kernel_size) if convolutions else 2
    sizes = [size] if size else [(side,) * dims for side in TRIED_SIDES]
    shapes = [(count, *each) for count in channels for each in sizes]
    if size and len(shapes) == 1:
        return shapes[0]
    if not convolutions and not size:
        shapes = [(width,) for width in widths] + shapes
    net = private_copy(model.net)
    for shape in shapes:
        with contextlib.suppress(Exception), trial_run():
            result = net(probe(2, shape).to(next(net.parameters(), model.mean)))
            if not isinstance(result, Tensor) or len(result) == 2:
                return shape
    return shapes[0]  # running the model on it will show the cause


def why_it_fails(model: Model, shape: Shape, error: Exception) -> XaikitError:
    """The cause and the remedy, for a model that does not run on inputs of this shape."""
    failure = f"The model fails at the shape {shape}: {error}"
    if isinstance(error, TypeError) and "required" in str(error):
        return XaikitError(
            f"The model needs more than an image ({error}). Only images are explained, so put it "
            "in an nn.Module whose forward(self, images) supplies the rest: "
            "self.net(images, self.extra.expand(len(images), -1))."
        )
    if model.device not in (None, "cpu") and ("device" in str(error) or ".cpu()" in str(error)):
        remedy = Remedy(
            "If it makes tensors on the CPU, run it there", "wrap_model", "device", "cpu"
        )
        return XaikitError(f"The model fails on {model.device}: {error}", remedy)
    if any(isinstance(layer, nn.Conv1d | nn.Conv3d) for layer in model.net.modules()):
        return XaikitError(f"{failure}. {ONLY_IMAGES}")
    if len(shape) == 3:
        remedy = Remedy("If photos have another size, give it, as", "wrap_model", "size", (96, 128))
        return XaikitError(f"{failure}.", remedy)
    return XaikitError(failure)


def _torchvision_size(net: nn.Module) -> Shape | None:
    """The size that torchvision states for this architecture, if only its head was changed."""
    home = type(net).__module__
    if not home.startswith("torchvision.models."):
        return None
    if side := getattr(net, "image_size", None):
        return side, side
    return _size_of_architecture(home, _backbone(net))


def _backbone(net: nn.Module) -> tuple:
    """The shapes of the weights ahead of the head, whatever their number of input channels."""
    named = [(name.split(".")[0], weight) for name, weight in net.named_parameters()]
    weights = [w for part, w in named if w.ndim > 1 and part not in TORCHVISION_HEADS]
    return tuple((len(weight), *weight.shape[2:]) for weight in weights)


@cache
def _size_of_architecture(home: str, backbone: tuple) -> Shape | None:
    from torchvision import models

    published = {
        name: models.get_model_weights(name)["DEFAULT"]
        for name in models.list_models(models)
        if models.get_model_builder(name).__module__ == home
    }
    for name in sorted(published, key=lambda name: published[name].meta["num_params"]):
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        with global_seed(0), Intercept(_without_memory):
            if _backbone(models.get_model(name, **options)) == backbone:
                return (published[name].transforms().crop_size[0],) * 2
    return None


def _without_memory(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Builds a network whose weights have shapes, but no values."""
    return function(*args, **kwargs | ({"device": "meta"} if function is torch.empty else {}))
