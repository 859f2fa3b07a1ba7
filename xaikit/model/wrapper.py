"""A model, as the kit sees it: images in [0, 1] go in, and logits come out."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from xaikit.core.errors import Remedy, XaikitError, unknown
from xaikit.model.declared import declared, described_by
from xaikit.model.hub import Unavailable
from xaikit.model.outputs import Task, find_scores, is_table, parts_of, two_sided, undo_activation
from xaikit.model.preprocessing import Preprocessing
from xaikit.samples.containers import class_names
from xaikit.samples.images import Shape

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Model(nn.Module):
    """A network with its preprocessing and its class names. Made by `wrap_model`."""

    mean: Tensor
    std: Tensor
    report: Any = None  # what `canonize` did, if it made this model

    def __init__(
        self,
        net: nn.Module,
        mean: Any = None,
        std: Any = None,
        classes: Sequence[str] | None = None,
        size: Shape | None = None,
        name: str = "model",
        output: int | str | None = None,
        device: str | None = None,
        precision: str = "float32",
        transform: Preprocessing | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.training = net.training
        self.has_statistics = mean is not None or std is not None
        self.register_buffer("mean", _per_channel(0 if mean is None else mean))
        self.register_buffer("std", _per_channel(1 if std is None else std))
        self.classes = class_names(classes)
        self.size, self.name, self.output = size, name, output
        self.device, self.precision = device, precision
        self.transform, self.task = transform, task
        self._key = output  # kept once it is found, as a graph has no values to find it by

    def options(self) -> dict[str, Any]:
        """Everything but the network: `Model(other_net, **model.options())` is a sibling."""
        names = ("classes", "size", "name", "output", "device", "precision", "transform", "task")
        statistics = {"mean": self.mean.tolist(), "std": self.std.tolist()}
        return (statistics if self.has_statistics else {}) | {x: getattr(self, x) for x in names}

    def settings(self) -> dict[str, Any]:
        """What decides the scores, apart from the network, as plain values."""
        return {
            "mean": self.mean.tolist(),
            "std": self.std.tolist(),
            "channels": "BGR" if self.is_bgr else "RGB",
            "transform": self.transform.digest if self.transform else None,
            "task": self.task,
            "precision": self.precision,
        }

    @property
    def is_bgr(self) -> bool:
        return self.transform is not None and self.transform.is_bgr

    def normalize(self, images: Tensor) -> Tensor:
        shape = (-1, *[1] * (images.ndim - 2))
        inputs = (images - self.mean.to(images).view(shape)).div_(self.std.to(images).view(shape))
        return inputs.flip(1) if self.is_bgr else inputs

    def forward(self, images: Tensor, layout: Callable | None = None) -> Tensor:
        scores, _ = self.scores(images, layout)
        return scores if self.task == "regression" else two_sided(scores)

    def scores(self, images: Tensor, layout: Callable | None = None) -> tuple[Tensor, str | None]:
        """The network's scores ahead of any final softmax or sigmoid, and which that was.

        `layout` reorders the normalised input in memory.
        """
        inputs = self.normalize(images).to(next(self.net.parameters(), images))
        inputs = layout(inputs) if layout else inputs
        if self.task == "regression":  # whatever squashes a value is part of it
            scores, activation = self.pick(self.net(inputs)), None
        else:
            scores, activation = undo_activation(lambda: self.pick(self.net(inputs)))
        scores = scores[None] if len(images) == 1 and scores.ndim == 1 else scores  # squeezed
        if not is_table(scores) or scores.numel() > 1 and len(scores) != len(images):
            raise XaikitError(
                f"A classifier returns (N, classes), but this model returns {tuple(scores.shape)}."
            )
        return scores.reshape(len(images), -1), activation

    def pick(self, result: Any) -> Any:
        """The class scores, out of whatever the network returns."""
        self._key = find_scores(result, self._key, self.classes)
        return result if self._key is None else parts_of(result)[self._key]

    def __repr__(self) -> str:
        mean, std = ([round(x, 4) for x in values.tolist()] for values in (self.mean, self.std))
        facts = [f"mean={mean}, std={std}, size={self.size}", self.task]
        if self.transform and self.transform.size == self.size:
            facts.append("its own resize and crop")
        return f"<Model {self.name}: {', '.join(filter(None, facts))}>"


def _per_channel(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().flatten().float().clone()


def unwrap(net: nn.Module) -> nn.Module:
    """The network within torch.compile or DataParallel, which only change how it is run."""
    inner = net.module if isinstance(net, nn.DataParallel) else getattr(net, "_orig_mod", net)
    return net if inner is net else unwrap(inner)


def wrap_model(
    net: nn.Module,
    mean: Any = None,
    std: Any = None,
    classes: Sequence[str] | None = None,
    size: int | Shape | None = None,
    name: str | None = None,
    output: int | str | None = None,
    device: str | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    *,
    transform: Callable | None = None,
    task: Task | None = None,
) -> Model:
    """Describe your own network to the kit. The network itself is never changed.

    What a timm or Hugging Face network declares need not be given.

    transform: what turns a PIL photo into its input, as used for validation. Photos go through
        it, masks follow, and the size, mean and std are read from it.
    mean, std: the normalisation it was trained with, for images in [0, 1].
    size: the side, or (height, width), to which whole photos are resized.
    classes: the class names, in the order of the logits.
    task: "multiclass", "multilabel" or "regression". By default multiclass, unless the outputs
        are probabilities that do not sum to one.
    output: the position or key of the logits, if it returns several things.
    device: where to compute. By default CUDA or MPS where present, else the CPU.
    precision: "bfloat16" speeds up plain forward and gradient passes, and costs accuracy.
    """
    if not isinstance(net, nn.Module):
        raise XaikitError(
            f"A model must be a torch.nn.Module, not a {type(net).__name__}. "
            "For a pretrained one, use load_model(name)."
        )
    if precision not in (None, "float32", "bfloat16"):
        raise XaikitError(unknown("precision", precision, ["float32", "bfloat16"]))
    if task not in (None, *get_args(Task)):
        raise XaikitError(unknown("task", task, get_args(Task)))
    net = unwrap(net)
    try:
        is_described = transform is not None or not (mean is None or size is None)
        options = net.options() if isinstance(net, Model) else declared(net, not is_described)
    except Unavailable as error:
        remedy = Remedy("Or state yours", "wrap_model", "size", 224, IMAGENET)
        raise XaikitError(f"{error} Give its image processor as transform=.", remedy) from error
    if transform is not None:
        measured = transform if isinstance(transform, Preprocessing) else Preprocessing(transform)
        options |= described_by(measured, net)
    given = {"mean": mean, "std": std, "classes": classes, "size": size, "name": name}
    given |= {"output": output, "device": device, "precision": precision, "task": task}
    options |= {key: value for key, value in given.items() if value is not None}
    if (side := options.get("size")) is not None:
        options["size"] = (side, side) if isinstance(side, int) else tuple(side)
    model = Model(net.net if isinstance(net, Model) else net, **options)
    model.report = getattr(net, "report", None) if isinstance(net, Model) else None
    _check(model)
    return model


def _check(model: Model) -> None:
    if (model.std <= 0).any():
        raise XaikitError("Every std must be above zero.")
    if model.size is not None and (len(model.size) != 2 or min(model.size) < 1):
        raise XaikitError(f"size is a side or (height, width), in pixels; got {model.size!r}.")
    try:
        torch.zeros((), device=model.device)
    except (RuntimeError, AssertionError) as error:
        raise XaikitError(f"The device {model.device!r} cannot be used here: {error}") from error
