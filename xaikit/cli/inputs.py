"""The options that name a model and its images, which several commands share."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from xaikit.core.errors import XaikitError

if TYPE_CHECKING:
    from xaikit.model.wrapper import Model
    from xaikit.samples.containers import Samples


def option(panel: str, metavar: str, text: str, default: Any = None, *flags: str) -> Any:
    return typer.Option(default, *flags, help=text, metavar=metavar, rich_help_panel=panel)


_model = partial(option, "Model")
_data = partial(option, "Data")
scoring_option = partial(option, "Scoring")
run_option = partial(option, "Run")


def with_inputs(command: Callable) -> Callable:
    """Give a command the options of `load_inputs`. It gets their values as its first argument."""
    shared = inspect.signature(load_inputs).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**values: Any) -> None:
        command({name: values.pop(name) for name in shared}, **values)

    parameters = [*shared.values(), *own]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def load_inputs(
    model: str | None = _model(
        "NAME",
        "shapes, a timm name such as resnet18, a Hugging Face id or folder, or a function that "
        "builds the network: module:function or file.py:function.",
    ),
    weights: Path | None = _model("FILE", "Safetensors, or a checkpoint. No code in it is run."),
    transform: str | None = _model(
        "FILE.PY:NAME", "The validation transform. Size, crop, mean and std are read from it."
    ),
    mean: str | None = _model(
        "R,G,B", "The normalisation used in training, for images in 0 to 1. Named models have one."
    ),
    std: str | None = _model("R,G,B", "See --mean."),
    classes: str | None = _model("A,B|FILE", "The class names, in the order of the logits."),
    size: str | None = _model("H,W", "The input size: 224, or 48,80."),
    task: str | None = _model("NAME", "multiclass, multilabel or regression."),
    output: str | None = _model("KEY", "Which of several outputs holds the logits: 0, or scores."),
    device: str | None = _model("NAME", "cpu, cuda or mps. By default the fastest."),
    images: Path | None = _data("PATH", "An image, a folder, or a folder of class folders."),
    annotations: Path | None = _data(
        "PATH", "Boxes or masks: CSV, COCO JSON, or a folder of VOC XML, YOLO or PNG files."
    ),
    label_map: list[str] | None = _data(
        "A=B|FILE", "The model's names for your labels: kitten=cat,puppy=dog, or a JSON file."
    ),
    data_classes: str | None = _data("A,B|FILE", "Names for numbered labels and masks, or voc."),
    boxes: bool = _data("", "Use COCO's boxes, even where it has masks.", False, "--boxes"),
    resize: str | None = _data(
        "whole", "Keep all of each photo, though the model declares a crop."
    ),
    value_range: str | None = _data("LOW,HIGH", "Black and white in deep images: 0,4095."),
    bands: str | None = _data("A,B,C", "The bands that the model gets, counted from 0."),
    columns: list[str] | None = _data("A=B", "A table's own headings: image=patientId."),
    folders: str | None = _data("HOW", "What class folders give: names, sorted or ignored."),
    mask_values: str | None = _data("A,B", "The objects' values or colours in masks: 2, or 2=cat."),
    mask_threshold: float | None = _data("X", "The value above which a mask shows the object."),
    limit: int | None = _data("N", "Use only N images, spread evenly over the set."),
) -> "tuple[Model, Samples]":
    import xaikit as xk
    from xaikit.cli import arguments
    from xaikit.model.checkpoints import find_code, open_model
    from xaikit.model.zoo import BUNDLED
    from xaikit.samples.images import spread

    if model is None and (images or weights):
        raise XaikitError("Say which model to explain, as in --model resnet18.")
    if annotations and not images:
        raise XaikitError("--annotations needs the --images that they belong to.")
    if limit is not None and limit < 1:
        raise XaikitError("--limit must be at least 1.")
    net = open_model(
        model or "shapes",
        weights,
        mean=arguments.numbers("--mean", mean, float),
        std=arguments.numbers("--std", std, float),
        size=arguments.numbers("--size", size, int, (1, 2)),
        classes=arguments.class_names(classes),
        device=device,
        task=task,
        output=output,
        transform=None if transform is None else find_code(transform),
    )
    if mean and net.mean.max() > 1:
        raise XaikitError("--mean and --std are for images in [0, 1]. Divide yours by 255.")
    mapping = arguments.pairs("--label-map", label_map or [])
    if images is None and (model or "shapes") in BUNDLED:
        samples = xk.make_shapes(limit or 24)
    else:
        names = arguments.class_names(data_classes) if "," in (data_classes or "") else data_classes
        reading: Any = {
            "classes": names,
            "boxes": boxes,
            "resize": resize,
            "value_range": arguments.numbers("--value-range", value_range, float, (2,)),
            "bands": arguments.values("--bands", bands),
            "columns": arguments.pairs("--columns", columns or []),
            "folders": folders,
            "mask_values": arguments.values("--mask-values", mask_values),
            "mask_threshold": mask_threshold,
        }
        samples = xk.load_samples(images, annotations, mapping, **reading)
    if limit:
        samples = samples[spread(range(len(samples)), limit)]
    return net, samples
