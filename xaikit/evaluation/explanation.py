"""Running an explainer, and what comes of it."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from xaikit.core.errors import XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import Sign, to_heatmap, to_relevance
from xaikit.core.methods import Method
from xaikit.core.notes import add_note
from xaikit.evaluation.adapters import explain_on_copies, fit
from xaikit.evaluation.batch import Batch, as_samples, working_copy_for
from xaikit.evaluation.contrasts import ITSELF, contrasts, groups, in_order, take
from xaikit.evaluation.reading import read_batches
from xaikit.evaluation.registry import resolve
from xaikit.explainers.features import last_stage
from xaikit.graph.layers import Marker
from xaikit.graph.nodes import append, clone, output_of
from xaikit.model.batching import batch_size_of
from xaikit.model.canonization import with_folded_graph
from xaikit.model.contrast import Contrast
from xaikit.model.fills import Baseline, explanation_map
from xaikit.model.large_jobs import job_of
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Samples

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class Explanation:
    """Attributions for some images, with all that is needed to draw and score them."""

    attribution: Tensor  # (N, C or 1, H, W), signed, never rescaled
    images: Tensor
    target: Tensor
    masks: Tensor
    names: list[str]
    explainer: Method
    model: WorkingCopy
    against: Tensor | None = None  # the class that each target is contrasted with

    def relevance(self) -> Tensor:
        """The attribution summed over channels: (N, H, W), signed."""
        return to_relevance(self.attribution)

    def heatmap(self, sign: Sign = "absolute") -> Tensor:
        """(N, H, W) in [0, 1]. With sign="positive", only evidence for the class is kept."""
        return to_heatmap(self.attribution, sign)

    def explanation_map(
        self, fill: Baseline = "black", complement: bool = False, sign: Sign = "absolute"
    ) -> Tensor:
        """The images, faded to the fill where the heatmap is low."""
        return explanation_map(self.model, self.images, self.heatmap(sign), fill, complement)

    @property
    def classes(self) -> list[str]:
        """The name of each image's target."""
        return [self.model.labels.name(index) for index in self.target.tolist()]

    @property
    def captions(self) -> list[str]:
        """What is explained in each image: "husky", or "husky, not timber wolf"."""
        if self.against is None:
            return self.classes
        others = map(self.model.labels.name, self.against.tolist())
        return [f"{own}, not {other}" for own, other in zip(self.classes, others, strict=True)]

    @property
    @standard_modes()
    def settings(self) -> dict[str, Any]:
        return settings_used(self.explainer, self.model)

    def to(self, device: Any) -> "Explanation":
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> "Explanation":
        """Some of the images: by position, slice or name, a list of those, or a boolean mask."""
        try:  # the same indices as for samples
            chosen = Samples.lazy(self.names, lambda row: row)[index]
        except (TypeError, ValueError) as error:
            if isinstance(error, XaikitError):
                raise
            raise XaikitError(
                "Index an explanation by position, slice or name, a list of those, or "
                f"{len(self)} booleans."
            ) from None
        rows: list[Any] = list(chosen.items())
        tensors = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        # The explainer finds each image's own settings by its name.
        return replace(self, names=chosen.names, **tensors)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shape, settings, why = tuple(self.attribution.shape), self.settings, ""
        if self.against is not None and len(self):
            settings.pop("against")
            first, *others = dict.fromkeys(self.captions)
            why = f" ({first}{'; ...' if others else ''})"
        by = f"{self.explainer.name} {settings}"
        return f"<Explanation of {self.model.name}{why} by {by}: {shape}>"


@standard_modes()
def explain(
    model: nn.Module, samples: Any, explainer: Any = "grad_cam", target: Any = None, **settings: Any
) -> Explanation:
    """Attribute the target's logit to the pixels of each image.

    explainer: a name, a function(model, images, target), a Captum class, or finished heatmaps.
    target: a class (index, name or synset), one for each image, or "prediction". By default the
        label where there is one, else the prediction.
    settings: the explainer's own; `batch_size`, the number of images in one pass; and `against`,
        a class, one for each image, or "runner-up", whose logit is subtracted from the target's.
    """
    samples = as_samples(samples)
    has_own = "batch_size" in resolve(explainer, "explainer", samples.names).settings
    with batch_size_of(None if has_own else settings.pop("batch_size", None)):
        method = resolve(explainer, "explainer", samples.names, settings)
        model = working_copy_for(model, samples)
        passes = len(samples) * method.passes
        model.expect(passes)
        with job_of(passes):
            found = _explain_in_parts(model, samples, method, target)
    if found.against is not None and (is_own := found.against == found.target).any():
        if is_own.all():
            raise XaikitError(
                f"against is the target itself, {found.classes[0]!r}, so there is no contrast. "
                "Give another class, or 'runner-up'."
            )
        warnings.warn(ITSELF, stacklevel=3)
    return found


def _explain_in_parts(
    model: WorkingCopy, samples: Samples, method: Method, target: Any
) -> Explanation:
    """The device holds one part at a time, and the next is read meanwhile."""
    whole: dict[str, Tensor] = {}
    done = 0
    for batch in read_batches(samples, model, target, [method]):
        (part,) = explain_batch(batch, model, [method])
        for name, values in vars(replace(part, images=batch.as_read(model))).items():
            if isinstance(values, Tensor):
                if name not in whole:
                    whole[name] = torch.empty(len(samples), *values.shape[1:], dtype=values.dtype)
                place = whole[name][done : done + len(part)]
                place.copy_(values.reshape_as(place))
        done += len(part)
    return replace(part, names=list(samples.names), **whole)  # type: ignore[arg-type]


def explain_batch(
    batch: Batch, model: WorkingCopy, methods: Sequence[Method], first: WorkingCopy | None = None
) -> Iterator[Explanation]:
    """An explanation by each method. Where a prediction is explained, it is the `first` model's."""
    images, first = batch.images(model), first or model
    target, masks = batch.targets_and_masks(model, first)
    for method in methods:
        against = None if method.against is None else contrasts(method, batch, model, first)
        if method.heatmaps is None:
            found = list(groups(method, batch.names, images.ndim, against))
            parts = [attribute(one, model, take(images, i), take(target, i)) for one, i in found]
            maps = in_order(parts, [rows for _, rows in found])
        else:
            parts = []
            for name, entry in zip(batch.names, batch.entries, strict=True):
                parts.append(fit(entry.heatmaps[method.name][None], images[:1], name))
            maps = torch.cat(parts)
        yield Explanation(maps, images, target, masks, batch.names, method, model, against)


def attribute(method: Method, model: WorkingCopy, images: Tensor, target: Tensor) -> Tensor:
    """The method's attributions for any number of images, computed a few at a time.

    If it has a class to contrast with, that is by now one index.
    """
    if method.against is not None:
        model = Contrast(model, method.against)
    if method.trusted:
        compute = partial(method.function, model, **method.arguments)
    else:
        compute = partial(explain_on_copies, method, model)
    maps = model.passes.run(compute, images, target).detach().contiguous()
    if method.against is not None and (target == method.against).any():
        add_note(ITSELF)
        maps[target == method.against] = torch.nan
    return maps


def settings_used(method: Method, model: WorkingCopy) -> dict[str, Any]:
    """The method's settings, with the layer that a class activation map chose."""
    if method.reads_layer and not method.settings["layer"]:
        return method.settings | {"layer": last_stage(model)}
    return method.settings


@standard_modes()
def predict(model: nn.Module, samples: Any, top: int = 3) -> "pd.DataFrame":
    """The likeliest classes of each image: a row per image and class."""
    import pandas as pd

    samples = as_samples(samples)
    model, rows = working_copy_for(model, samples), []
    model.expect(len(samples))
    for part in read_batches(samples, model):
        with job_of(len(samples)):
            logits = part.logits(model)
        best = logits.topk(min(top, model.labels.count)).indices  # probabilities may round alike
        found = model.outputs.to_probabilities(logits).gather(1, best)
        for name, values, indices in zip(part.names, found.tolist(), best.tolist(), strict=True):
            rows += [(name, model.labels.name(i), p) for i, p in zip(indices, values, strict=True)]
    quantity = "value" if model.outputs.task == "regression" else "probability"
    return pd.DataFrame(rows, columns=["image", "class", quantity])


@standard_modes()
def layer_relevance(explanation: Explanation) -> dict[str, Tensor]:
    """A rule-based explanation's relevance at the output of each layer, from input to logits.

    Each tensor has a row for each image, even where the layer itself puts windows or tokens first.
    A module that is called twice is reported for its last call. One that relevance does not reach,
    such as a gate or a layer for queries, is left out.
    """
    if not explanation.explainer.propagates:
        raise XaikitError("Only Excitation Backprop and LRP have a relevance in every layer.")
    e = explanation.to(explanation.model.device)
    if e.explainer.settings.get("canonize"):
        e = replace(
            e, model=with_folded_graph(e.model), explainer=e.explainer.using(canonize=False)
        )
    graph = clone(e.model.graph)
    names = dict.fromkeys(name for node in graph.nodes for name in node.meta["output_of"])
    parts: dict[str, list[Tensor]] = {name: [] for name in names}
    shapes = [n.meta["shape"] for n in graph.nodes if n.meta["output_of"] and n.meta["data"]]
    is_by_image = all(shape[0] == len(e.model.example) for shape in shapes if shape)

    def keep(name: str, marker: nn.Module, at_input: Any, at_output: Any) -> None:
        if (found := at_output[0]) is not None:
            found = found if is_by_image or len(found) == 1 else found[None]
            parts[name].append(found.cpu().clone())

    for name in names:
        marker = Marker()
        marker.register_full_backward_hook(partial(keep, name))
        append(output_of(graph, name), marker, name)  # type: ignore[arg-type]
    watched = copy.copy(e.model)
    watched._graph = graph
    together = list(groups(e.explainer, e.names, e.images.ndim, e.against))
    if not is_by_image:
        together = [(one, [i]) for one, rows in together for i in rows]
    inputs = [attribute(one, watched, e.images[i], e.target[i]).cpu() for one, i in together]
    order = [rows for _, rows in together]
    return {name: in_order(x, order) for name, x in ({"input": inputs} | parts).items() if x}
