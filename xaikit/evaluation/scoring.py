"""Scoring one explanation."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xaikit.core.errors import NotApplicable, XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import Sign
from xaikit.core.methods import Method
from xaikit.core.notes import collecting_notes
from xaikit.core.randomness import checksum
from xaikit.evaluation.adapters import score_on_copies
from xaikit.evaluation.contrasts import groups, in_order, take
from xaikit.evaluation.explanation import Explanation, attribute
from xaikit.evaluation.registry import resolve
from xaikit.model.cache import prepare
from xaikit.model.direct import as_target
from xaikit.model.large_jobs import job_of
from xaikit.model.working import WorkingCopy, remembering_logits
from xaikit.model.wrapper import Model, wrap_model
from xaikit.samples.images import as_tensor

REPEATS = 32  # explanations of changed inputs, kept for the next metric that asks


@standard_modes()
def score(
    explanation: Explanation, metric: Any, sign: Sign = "absolute", **settings: Any
) -> Tensor:
    """One metric's score for each image of an explanation."""
    method = resolve(metric, "metric", settings=settings)
    passes = len(explanation) * method.passes
    explanation.model.expect(passes)
    with job_of(passes), remembering_logits(), collecting_notes() as notes:
        scores = score_all(explanation.to(explanation.model.device), [method], sign)[:, 0]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return scores


def score_all(e: Explanation, metrics: Sequence[Method], sign: Sign) -> Tensor:
    """The scores (images, metrics). Each metric gets the inputs that it names.

    Images are scored together only if they share the explainer's settings and contrast. So
    whatever a metric explains again, it is with that image's.
    """
    explains_again = any("explain" in metric.inputs for metric in metrics)
    found = list(groups(e.explainer, e.names, e.images.ndim, e.against if explains_again else None))
    scores = []
    for method, rows in found:
        tensors: Any = {name: take(x, rows) for name, x in vars(e).items() if isinstance(x, Tensor)}
        part = replace(e, explainer=method, names=[e.names[i] for i in rows], **tensors)
        scores.append(_score_part(part, metrics, sign))
    return in_order(scores, [rows for _, rows in found])


def _score_part(e: Explanation, metrics: Sequence[Method], sign: Sign) -> Tensor:
    repeats: dict[tuple, Tensor] = {}
    has_several = sum("explain" in metric.inputs for metric in metrics) > 1

    def explain(images: Tensor, target: Tensor, model: WorkingCopy | None = None) -> Tensor:
        """The same explainer's attributions for other images, targets or weights."""
        if model is not None:  # other weights are the point here, so they are not checked
            return attribute(replace(e.explainer, check_model=None), model, images, target)
        if len(repeats) > REPEATS or not has_several:
            return attribute(e.explainer, e.model, images, target)
        if (key := (checksum(images, target), images.shape)) not in repeats:
            repeats[key] = attribute(e.explainer, e.model, images, target)
        return repeats[key]

    explain.against = e.explainer.against  # type: ignore[attr-defined]
    inputs = {
        "heatmap": e.heatmap(sign),
        "relevance": e.relevance() if any("relevance" in m.inputs for m in metrics) else None,
        "attribution": e.attribution,
        "mask": e.masks,
        "model": e.model,
        "images": e.images,
        "target": e.target,
        "explain": explain if e.explainer.heatmaps is None else None,
        "sign": sign,
    }
    return torch.stack([_score(metric, inputs) for metric in metrics], dim=1)


def _explain_for_user(
    explain: Callable, own: WorkingCopy, images: Any, target: Any, model: Model | None = None
) -> Tensor:
    """`explain` for a user's metric, which may edit the result, or a model between two calls."""
    images = own.as_input(torch.as_tensor(images).detach())
    if model is not None:
        if not isinstance(model, Model):
            raise XaikitError("Give explain the metric's model, or a changed deep copy of it.")
        model = prepare(wrap_model(model), own.shape)
    with standard_modes():
        return explain(images, as_target(own, target, len(images)), model).clone()


def _score(metric: Method, inputs: dict[str, Any]) -> Tensor:
    if wrong := [name for name in metric.inputs if name not in inputs]:
        raise XaikitError(unknown(f"input of the metric {metric.name}", wrong[0], inputs))
    images, wanted = inputs["images"], {name: inputs[name] for name in metric.inputs}
    defined = inputs["heatmap"].flatten(1).amax(1) > 0  # false for NaN too
    if "mask" in wanted:
        if images.ndim != 4:
            raise NotApplicable(f"{metric.name} needs images with masks, not vectors.")
        defined &= wanted["mask"].flatten(1).view(torch.uint8).amax(1).bool()
    defined = defined.cpu()
    if any(value is None for value in wanted.values()) or not defined.any():
        return torch.full((len(images),), torch.nan, dtype=torch.float64)

    if metric.trusted:
        values = metric.function(**wanted, **metric.chosen)
    else:
        if "explain" in wanted:
            wanted["explain"] = partial(_explain_for_user, inputs["explain"], inputs["model"])
        values = score_on_copies(metric, wanted, images)
    values = as_tensor(values).double().flatten()
    if len(values) != len(images):
        raise XaikitError(f"{metric.name} gave {len(values)} scores for {len(images)} images.")
    return values.where(defined & values.isfinite(), torch.nan)
