"""One pass over the samples that keeps each image's prediction and a small copy of its heatmap."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans, vq
from torch import Tensor

from xaikit.analysis.regions import place
from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.evaluation.batch import Batch, as_model_sees
from xaikit.evaluation.explanation import Explanation
from xaikit.evaluation.plan import Plan
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Samples

ALL = "all images"
SIDE = 64  # of the heatmaps that are kept: 4 kB an image
FEWEST = 8  # images, for a class to be examined by itself
KINDS, ALIKE = 3, 0.8  # at most so many kinds, whose means correlate less than this
PEAK = 2.5  # times the mean heat, for a kind to be said to lie somewhere


class Kind(NamedTuple):
    """Heatmaps that look alike."""

    share: float
    rows: np.ndarray  # the most typical first
    place: str  # of the hottest part of their mean, or "spread"


@dataclass
class Survey:
    """The readable images, with a row of `table` and a heatmap for each."""

    plan: Plan
    samples: Samples
    table: pd.DataFrame
    heatmaps: Tensor  # (N, SIDE, SIDE), in bytes

    @property
    def model(self) -> WorkingCopy:
        return self.plan.first_model

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width of the images as the model sees them."""
        return self.model.shape[1:]

    def groups(self) -> dict[str, np.ndarray]:
        """The rows of all images, then of each class that has enough, unless it has them all."""
        classes: Any = self.table.groupby("class", sort=False).indices
        kept = {name: rows for name, rows in classes.items() if len(rows) >= FEWEST}
        return {ALL: np.arange(len(self.table))} | (kept if len(classes) > 1 else {})

    def images(self, rows: Any) -> Tensor:
        """Some of the images, read again as the model sees them."""
        return self.plan.read(self.samples[list(rows)]).images(self.model)

    def heat(self, rows: Any, side: int) -> Tensor:
        """Each image's share of its heat in every cell of a grid: (N, side, side)."""
        parts = self.heatmaps[rows].split(256)
        cells = torch.cat([F.adaptive_avg_pool2d(part.float(), side) for part in parts])
        return cells / cells.sum((1, 2), keepdim=True).clamp(min=1e-9)

    def mean_heat(self, rows: np.ndarray, side: int = SIDE) -> Tensor:
        parts = np.array_split(rows, math.ceil(len(rows) / 256))
        return torch.stack([self.heat(part, side).sum(0) for part in parts]).sum(0) / len(rows)

    def kinds(self, rows: np.ndarray) -> list[Kind]:
        """The commonest kinds of heatmap first, by k-means on where the heat lies."""
        rows = rows[(self.heatmaps.flatten(1).amax(1) > 0).numpy()[rows]]
        if not len(rows):
            return []
        points = self.heat(rows, 8).flatten(1).sqrt().double().numpy()
        centres = points.mean(0, keepdims=True)
        for count in range(2, min(KINDS, len(rows) // 3) + 1):
            more, _ = kmeans(points, count, iter=5, rng=0)
            likeness = torch.from_numpy(more).corrcoef().view(len(more), -1).triu(1)
            if likeness.nan_to_num().max() < ALIKE:
                centres = more
        nearest, distance = vq(points, centres)
        order = distance.argsort(kind="stable")
        members = [rows[order[nearest[order] == kind]] for kind in np.unique(nearest)]
        members.sort(key=len, reverse=True)
        means = [self.mean_heat(x, 8) for x in members]
        places = [place(x == x.max()) if x.max() > PEAK * x.mean() else "spread" for x in means]
        return [Kind(len(x) / len(rows), x, at) for x, at in zip(members, places, strict=True)]

    def mistakes(self, rows: np.ndarray) -> np.ndarray:
        """The rows that the model got wrong, the most confident first."""
        table = self.table.iloc[rows]
        wrong = table[~table["correct"].fillna(True)]
        return wrong.sort_values("confidence", ascending=False, kind="stable").index.to_numpy()


def survey(plan: Plan, samples: Samples, progress: bool) -> Survey:
    """Explain every image by the plan's explainer. Unreadable ones go to `plan.problems`."""
    (name,), rows, heatmaps = plan.models, [], []
    plan.passes = len(samples) * (1 + plan.explainers[0].passes)
    for batch in plan.batches(samples, "Explaining" if progress else None):
        with plan.at_work():
            (e,) = plan.explain(batch, name, plan.explainers)
            if isinstance(e, NotApplicable):
                raise e
            rows += _describe(batch, e)
            if plan.accuracy:
                plan.accuracy.observe(batch)
        small = F.adaptive_avg_pool2d(e.heatmap(plan.sign).nan_to_num().cpu(), SIDE)
        peak = small.amax((1, 2), keepdim=True).clamp(min=1e-30)
        heatmaps.append((255 * small / peak).round().byte())
    if not rows:
        name, why = next(iter(plan.problems.items()))
        raise XaikitError(f"None of the images can be used. {name}: {why}")
    table = pd.DataFrame(rows).astype({"correct": "boolean"})
    readable = samples[[name not in plan.problems for name in samples.names]]
    return Survey(plan, readable, table, torch.cat(heatmaps))


def _describe(batch: Batch, e: Explanation) -> list[dict[str, Any]]:
    """A row for each image. A label that is none of the model's classes still groups images."""
    model, rows = e.model, []
    confidences = model.confidences(e.images).cpu()
    for i, (entry, target) in enumerate(zip(batch.entries, e.target.tolist(), strict=True)):
        is_value = model.outputs.task == "regression"
        label = None if is_value else as_model_sees(entry.label, model, batch.classes)
        found = [] if label is None else model.labels.find(label)
        index = found[0] if len(found) == 1 else -1
        if index >= 0:
            label = model.labels.name(index)
        own = {"class": e.classes[i] if label is None else str(label), "label": index}
        rows.append({"image": e.names[i], **own, "target": target})
    table = pd.DataFrame(rows)
    return table.join(answers_of(model, confidences, table)).to_dict("records")  # type: ignore[return-value]


def answers_of(model: WorkingCopy, confidences: Tensor, table: pd.DataFrame) -> pd.DataFrame:
    """The prediction for each row of the table, its confidence, and whether it is the label.

    A multi-label model is asked only about the explained class, and says yes from 0.5.
    """
    target, label = table["target"].to_numpy(), table["label"].to_numpy()
    values = confidences.cpu().double().numpy()
    index = values.argmax(1) if model.outputs.task == "multiclass" else target
    confidence = values[np.arange(len(values)), index]
    prediction = np.array([model.labels.name(i) for i in index], object)
    correct = index == label
    if model.outputs.task == "multilabel":
        is_absent = confidence < 0.5
        prediction[is_absent] = "no " + prediction[is_absent]
        confidence = np.where(is_absent, 1 - confidence, confidence)
        correct = values[np.arange(len(values)), label] >= 0.5
    columns = {"prediction": prediction, "confidence": confidence}
    known = pd.array(np.where(label >= 0, correct, None), "boolean")  # type: ignore[call-overload]
    return pd.DataFrame(columns | {"correct": known}, index=table.index)
