"""Does a model get the labels right? One that is set up wrongly is usually near chance."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xaikit.core.isolation import standard_modes
from xaikit.evaluation.batch import Batch, as_model_sees
from xaikit.evaluation.labels import Labelled
from xaikit.evaluation.reading import read_batch
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Label, Samples

MOST, FEWEST = 100, 4  # labelled images to judge by
MARGIN = 0.1  # an accuracy at most this far above chance is near it
LEVEL = 0.05
DRAWS = 4000  # simulated scores of a model that is halfway from chance to perfect
ROUNDING = 1e-9
CAUSES = (
    "Explanations of a model that is guessing say little. The usual causes are the wrong "
    "normalisation (mean and std), input size or crop, class order or label mapping, or range of "
    "pixel values, and weights that were not loaded."
)


@dataclass
class Accuracy:
    """Whether the model got each image right. Every class counts alike, however few it has."""

    classes: np.ndarray
    hits: np.ndarray
    chance: float  # the balanced accuracy of guesses that ignore the image
    success: str = "predicts the label"

    def __str__(self) -> str:
        return f"{self.success} for {self.hits.sum()} of the {len(self.hits)} images tried"

    @property
    def balanced(self) -> float:
        """The mean over the classes of the share of their images that it got right."""
        return float(np.mean([self.hits[self.classes == c].mean() for c in set(self.classes)]))

    @property
    def is_near_chance(self) -> bool:
        """Near or below chance, and significantly below halfway from chance to perfect.

        That test is what keeps a few unlucky images from counting against a good model.
        """
        if len(self.hits) < FEWEST or self.balanced > self.chance + MARGIN + ROUNDING:
            return False
        _, counts = np.unique(self.classes, return_counts=True)
        halfway = (self.chance + 1) / 2
        hits = np.random.default_rng(0).binomial(counts, halfway, (DRAWS, len(counts)))
        as_poor = (hits / counts).mean(1) <= self.balanced + ROUNDING
        return bool(as_poor.mean() < LEVEL)


def single_label(logits: Tensor, labels: list[list[int]]) -> Accuracy:
    """A hit is to predict one of the image's labels, of which the first is its class."""
    classes, predicted = np.array([own[0] for own in labels]), logits.argmax(1).tolist()
    hits = np.array([guess in own for guess, own in zip(predicted, labels, strict=True)])
    chance, present = 1 / logits.shape[1], np.unique(classes)
    if len(present) > 1:  # the same answers, dealt out to the images at random
        chance = max(chance, np.isin(predicted, present).mean() / len(present))
    return Accuracy(classes, hits, chance)


def multi_label(probabilities: Tensor, labels: list[list[int]]) -> Accuracy:
    """A hit is to give the label a higher probability than the images without it get on average.

    A rare finding may never reach 0.5, which is the bar only if every image has the label.
    """
    classes, hits = [own[0] for own in labels], []
    for row, index in zip(probabilities, classes, strict=True):
        without = probabilities[[index not in own for own in labels], index]
        hits.append(bool(row[index] > (without.mean() if len(without) else 0.5)))
    success = "gives the label a higher probability than where it is absent"
    return Accuracy(np.array(classes), np.array(hits), 0.5, success)


class AccuracyCheck:
    """The models' accuracy on at most `MOST` labelled images, spread evenly over the classes."""

    def __init__(
        self, models: Mapping[str, WorkingCopy], samples: Samples, labelled: Sequence[Labelled]
    ) -> None:
        self.models = {
            k: model for k, model in models.items() if model.outputs.task != "regression"
        }
        self.samples = samples[_spread(samples.names, labelled) if self.models else []]
        self.labels: dict[str, list[Label]] = {}  # by image: its own, then its objects'
        self.logits: dict[str, dict[str, Tensor]] = {name: {} for name in self.models}

    def observe(self, batch: Batch) -> None:
        """Keep the logits of the chosen images in a batch that was read anyway."""
        entries = {
            name: entry
            for name, entry in zip(batch.names, batch.entries, strict=True)
            if name in self.samples.names and entry.label is not None
        }
        if not entries:
            return
        for name, model in self.models.items():
            self.logits[name].update(zip(batch.names, batch.logits(model).cpu(), strict=True))
        for name, entry in entries.items():
            _, objects = next(iter(entry.pictures.values()))
            self.labels[name] = [entry.label, *(label for label, _ in objects if label is not None)]

    @standard_modes()
    def measure(self) -> dict[str, Accuracy]:
        """By model, for those whose classes the labels are."""
        unseen = self.samples[[name not in self.labels for name in self.samples.names]]
        for part in unseen.split(min((m.passes.size for m in self.models.values()), default=1)):
            self.observe(read_batch(part, self.models.values(), problems={}))

        results, images = {}, sorted(self.labels)
        for name, model in self.models.items():
            found = [[self._find(label, model) for label in self.labels[x]] for x in images]
            if not (found and all(own for own, *_ in found)):
                continue
            labels = [sum(indices, []) for indices in found]
            logits = torch.stack([self.logits[name][image] for image in images]).cpu()
            if model.outputs.task == "multilabel":
                results[name] = multi_label(model.outputs.to_probabilities(logits), labels)
            else:
                results[name] = single_label(logits, labels)
        return results

    def _find(self, label: Label, model: WorkingCopy) -> list[int]:
        label = as_model_sees(label, model, self.samples.classes)
        return [] if label is None else model.labels.find(label)


def near_chance_notes(accuracies: Mapping[str, Accuracy]) -> list[str]:
    """One note on all the models that are near chance, if there are any."""
    findings = [
        f"The model {name} is near chance on these labels, or worse: it {accuracy}. Its balanced "
        f"accuracy is {accuracy.balanced:.0%}, and guessing gives {100 * accuracy.chance:.2g}%."
        for name, accuracy in accuracies.items()
        if accuracy.is_near_chance
    ]
    return [" ".join([*findings, CAUSES])] if findings else []


def _spread(names: list[str], labelled: Sequence[Labelled]) -> list[int]:
    """Positions of one random image of each class, then of a second, and so on.

    The images whose labels are not known before they are read count as one more class.
    """
    labels = {name: label for name, label, _ in labelled}
    taken: Counter[Label] = Counter()
    rounds = {}
    for position in np.random.default_rng(0).permutation(len(names)).tolist():
        label = labels.get(names[position])
        if label is not None or names[position] not in labels:
            taken[label] += 1
            rounds[position] = taken[label]
    return sorted(sorted(rounds, key=rounds.__getitem__)[:MOST])
