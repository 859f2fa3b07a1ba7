"""Samples as they were read, and which class is explained in each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from xaikit.core.errors import Remedy, UnreadableSample, XaikitError
from xaikit.core.randomness import seeded
from xaikit.model.cache import prepare
from xaikit.model.identity import identify
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Label, Samples, union
from xaikit.samples.images import Shape
from xaikit.samples.loading import load_samples

PREDICTION = "prediction"


class Entry(NamedTuple):
    """All that was read or chosen for one image."""

    label: Label
    target: Label  # as the user chose it
    pictures: dict[tuple, tuple]  # as each model sees them, the image and its labelled masks
    heatmaps: dict[str, Tensor]  # those that are stored, by explainer


@dataclass
class Batch:
    """Samples as they were read, ready to be explained."""

    classes: list[str] | None
    names: list[str]
    entries: list[Entry]
    _as_read: dict[WorkingCopy, Tensor] = field(default_factory=dict, init=False)
    _images: dict[WorkingCopy, Tensor] = field(default_factory=dict, init=False)
    _logits: dict[WorkingCopy, Tensor] = field(default_factory=dict, init=False)

    def digests(self) -> dict[str, str]:
        return {name: identify(*e) for name, e in zip(self.names, self.entries, strict=True)}

    def as_read(self, model: WorkingCopy) -> Tensor:
        """The images on the CPU. A GPU fetches them faster from pinned memory."""
        if model not in self._as_read:
            images = [entry.pictures[view_of(model)][0] for entry in self.entries]
            shape, is_pinned = (len(images), *model.shape), model.example.is_cuda
            room = torch.empty(shape, dtype=model.dtype, pin_memory=is_pinned)
            self._as_read[model] = torch.stack([x.to(room.dtype) for x in images], out=room)
        return self._as_read[model]

    def images(self, model: WorkingCopy) -> Tensor:
        if model not in self._images:
            self._images[model] = seeded(self.as_read(model), model.device)
        return self._images[model]

    def logits(self, model: WorkingCopy) -> Tensor:
        if model not in self._logits:
            self._logits[model] = model.logits(self.images(model))
        return self._logits[model]

    def targets_and_masks(self, model: WorkingCopy, first: WorkingCopy) -> tuple[Tensor, Tensor]:
        """The class to explain in each image, and the mask of its objects.

        That is the chosen target, else the label, else what the `first` model predicts.
        """
        indices, masks = [], []
        predictions: list[int] = []  # computed when the first is needed
        for i, entry in enumerate(self.entries):
            own = as_model_sees(entry.label, model, self.classes)
            target = own if entry.target is None else entry.target
            image, drawn = entry.pictures[view_of(model)]
            objects = [(as_model_sees(label, model, self.classes), mask) for label, mask in drawn]
            if model.outputs.task == "regression":
                index, is_predicted = _value_to_explain(model, entry.target), True
            elif is_predicted := target is None or target == PREDICTION:
                predictions = predictions or self.logits(first).argmax(1).tolist()
                index = model.labels.same(predictions[i], first.labels.name(predictions[i]))
            else:
                index = model.labels.index(target)
            chosen = [
                mask
                for label, mask in objects
                if label is None or label == target or index in model.labels.find(label)
            ]
            if is_predicted and not chosen:  # it is compared with the labelled class's objects
                chosen = [mask for label, mask in objects if label == own]
            indices.append(index)
            masks.append(union(chosen, image))
        return torch.tensor(indices, device=model.device), torch.stack(masks).to(model.device)

    def class_names(self, model: WorkingCopy, first: WorkingCopy) -> list[tuple[str | None, ...]]:
        """Each image's label, prediction and target. A regressor predicts no class."""
        name = model.labels.name
        predictions: list[str | None] = [None] * len(self.names)
        if model.outputs.task != "regression":
            predictions = [name(i) for i in self.logits(model).argmax(1).tolist()]
        labels = [_label_name(entry.label, model, self.classes) for entry in self.entries]
        targets = map(name, self.targets_and_masks(model, first)[0].tolist())
        return list(zip(labels, predictions, targets, strict=True))


def _label_name(label: Label, model: WorkingCopy, classes: list[str] | None) -> str | None:
    """The model's name for the label, so that it can be compared; if it has none, the data's."""
    if (seen := as_model_sees(label, model, classes)) is None:
        return None
    if model.outputs.task != "regression" and len(found := model.labels.find(seen)) == 1:
        return model.labels.name(found[0])
    return dict(enumerate(classes or [])).get(seen, str(seen))  # type: ignore[arg-type]


def _value_to_explain(model: WorkingCopy, target: Label) -> int:
    """A regressor has no likeliest class, and an image's label names none of its outputs."""
    if target not in (None, PREDICTION):
        return model.labels.index(target)  # type: ignore[arg-type]
    if model.labels.count > 1:
        remedy = Remedy("Choose one", "evaluate", "target", 0)
        raise XaikitError(f"The regressor returns {model.labels.count} values.", remedy)
    return 0


def view_of(model: WorkingCopy) -> tuple[Shape, str | None]:
    """The same for all models to which a photo looks the same."""
    return model.shape, model.transform.digest if model.transform else None


def as_samples(samples: Any) -> Samples:
    """Samples as they are; tensors and arrays wrapped; anything else through `load_samples`."""
    if not isinstance(samples, Samples):
        first = samples[0] if isinstance(samples, list | tuple) and samples else samples
        is_file = isinstance(first, str | Path | Image.Image | Dataset | DataLoader)
        samples = load_samples(samples) if is_file else Samples(samples)
    if not len(samples):
        raise XaikitError("There are no images to work on.")
    return samples


def working_copy_for(model: nn.Module, samples: Samples) -> WorkingCopy:
    """Photos are resized to suit the model, while tensors set the input's shape themselves."""
    try:
        source = next(samples.items()).source
    except UnreadableSample:
        return prepare(model)
    return prepare(model, tuple(source.shape) if isinstance(source, Tensor) else None)


def as_model_sees(label: Label, model: WorkingCopy, classes: list[str] | None) -> Label:
    """Where both the data and the model name their classes, they are matched by name."""
    if not (isinstance(label, int) and classes and model.labels.names):
        return label
    if not 0 <= label < len(classes):
        raise XaikitError(f"The label {label} is not one of the {len(classes)} classes.")
    return classes[label]
