"""Which class each image's target is contrasted with, under `against=`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xaikit.core.errors import XaikitError
from xaikit.core.methods import Method
from xaikit.evaluation.batch import Batch
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Label, per_image

RUNNER_UP = "runner-up"
ITSELF = "Where `against` is the target itself there is no contrast, so the map is undefined."


def checked_contrasts(method: Method, model: WorkingCopy, count: int) -> list[Label]:
    """For each of `count` images, the model's index of the class to contrast with, or RUNNER_UP."""
    if model.labels.count == 1:
        raise XaikitError("against needs a second output, and this regressor has one.")
    labels = per_image(method.against, count, "classes in against")
    if None in labels:
        raise XaikitError("against needs a class for every image, and one is None.")
    if RUNNER_UP in labels and model.outputs.task == "regression":
        raise XaikitError("A regressor has no runner-up. Give against the index of a value.")
    try:
        return [x if x == RUNNER_UP else model.labels.index(x) for x in labels]  # type: ignore[arg-type]
    except XaikitError as error:
        raise XaikitError(f"against takes a class or {RUNNER_UP!r}. {error.args[0]}") from None


def contrasts(method: Method, batch: Batch, model: WorkingCopy, first: WorkingCopy) -> Tensor:
    """The class to contrast with in each image. Like a prediction, a runner-up is the `first`
    model's, so that all models explain the same."""
    chosen = checked_contrasts(method, model, len(method.rows or batch.names))
    if method.rows:
        chosen = [chosen[method.rows[name]] for name in batch.names]
    if RUNNER_UP in chosen:
        target, _ = batch.targets_and_masks(first, first)
        others = batch.logits(first).scatter(1, target[:, None], -torch.inf)
        for i, best in enumerate(others.argmax(1).tolist()):
            if chosen[i] == RUNNER_UP:
                chosen[i] = model.labels.same(best, first.labels.name(best))
    return torch.tensor(chosen, device=model.device)


def groups(
    method: Method, names: list[str], ndim: int, against: Tensor | None
) -> Iterator[tuple[Method, list[int]]]:
    """The rows that can be explained together, each with the method that holds their settings."""
    for one, part in method.for_images(names, ndim):
        rows = list(range(len(names)))[part]
        if against is None:
            yield one, rows
            continue
        classes = against.tolist()
        for other in dict.fromkeys(classes[part]):
            yield one.using(against=other), [i for i in rows if classes[i] == other]


def take(values: Tensor, rows: list[int]) -> Tensor:
    """One group's rows. If that is all of them, no copy is made."""
    return values if len(rows) == len(values) else values[rows]


def in_order(parts: list[Tensor], rows: list[list[int]]) -> Tensor:
    """The groups' results, in the order of the images."""
    if len(parts) == 1:
        return parts[0]
    order = torch.tensor([i for group in rows for i in group]).argsort()
    return torch.cat(parts)[order]
