"""`evaluate`: every metric for every explainer and model, a few images at a time."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn
from tqdm.auto import tqdm

from xaikit import __version__
from xaikit.core.errors import NotApplicable, UnreadableSample, XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import Sign
from xaikit.core.methods import Method
from xaikit.core.notes import add_note, collecting_notes
from xaikit.core.randomness import digest
from xaikit.evaluation.accuracy import AccuracyCheck, near_chance_notes
from xaikit.evaluation.batch import PREDICTION, Batch, as_samples, working_copy_for
from xaikit.evaluation.contrasts import checked_contrasts
from xaikit.evaluation.explanation import Explanation, explain_batch, settings_used
from xaikit.evaluation.labels import Labelled, check_labels, listed
from xaikit.evaluation.protocols import Protocol, find_protocol
from xaikit.evaluation.reading import Reading, Request, one_ahead, requests
from xaikit.evaluation.registry import CONTROLS, configure, resolve_all
from xaikit.evaluation.scoring import score_all
from xaikit.metrics.stability import parameter_randomization
from xaikit.model.batching import batch_size_of
from xaikit.model.large_jobs import job_of
from xaikit.model.working import WorkingCopy, remembering_logits
from xaikit.samples.containers import Label, Samples, per_image
from xaikit.samples.images import as_tensor

COLUMNS = ["model", "image", "explainer", "metric", "value"]
CLASSES = ["label", "prediction", "target"]  # further columns
OPTIONS = ("target", "against", "controls", "sign", "protocol")
DEFAULT_METRICS = ("relevance_gain", "class_correlation", "parameter_randomization")
WITH_MASKS = ("pixel_energy", "rank_accuracy")  # by default too, where there are masks or boxes


@standard_modes()
def evaluate(
    model: nn.Module | Mapping[str, nn.Module],
    samples: Any,
    explainers: Any = "grad_cam",
    metrics: Any = None,
    *,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """A row per score, with the columns model, image, explainer, metric and value, and then
    the names of three classes: the image's label, that model's prediction, and the target.

    model: one model, or a dict of named ones. All explain the same targets.
    explainers, metrics: names, functions or `configure`d methods; a dict renames them. The default
        metrics are relevance_gain, class_correlation and parameter_randomization, and with masks
        or boxes also pixel_energy and rank_accuracy.
    batch_size: how many images go through the model at once. By default what suits it.
    options: `target` and `against` as in `explain`; `controls=False` to leave out the control
        heatmaps; `sign="positive"`; `protocol="rise"` for a paper's metrics and settings; and any
        setting, such as `threshold=0.3`, for all that have it.

    An undefined score is NaN. The result's `attrs["settings"]` says how it was made, and
    `attrs["notes"]` lists what a reader should know first, such as a model that is near chance.
    """
    samples = as_samples(samples)
    plan = make_plan(model, samples, explainers, metrics, batch_size, **options)
    plan.warn_of_labels()
    scores: dict[str, Scored] = {}
    for batch in plan.batches(samples, "Scoring" if progress else None):
        scores.update(plan.score(batch))
    return plan.table(samples.names, scores)


def progress_bar(label: str | None, left: int, done: int) -> tqdm:
    look: Any = {"unit": "image", "delay": 1, "leave": False, "disable": not label}
    return tqdm(desc=label, initial=done, total=done + left, **look)


class Scored(NamedTuple):
    """One image's scores by model, then explainer, then metric; and the notes on its batch."""

    values: np.ndarray
    notes: list[str]
    classes: Sequence[Sequence[str | None]]  # for each model, the label, prediction and target


@dataclass
class Plan:
    """What to compute for any batch of the samples."""

    models: dict[str, WorkingCopy]
    explainers: list[Method]
    metrics: list[Method]
    targets: dict[str, Label]  # by image name, where the user chose
    sign: Sign = "absolute"
    batch_size: int | None = None
    passes: int = 0  # of each model, roughly, for all the samples
    problems: dict[str, str] = field(default_factory=dict)  # the images that could not be read
    asked: list[str] = field(default_factory=list)  # the explainers, less the controls added
    lacking: dict[str, list[Label]] = field(default_factory=dict)  # labels that a model has not
    accuracy: AccuracyCheck | None = None  # a worker of a cluster has none
    against: Label = None  # for the record: the whole run's, or "per image"
    protocol: Protocol = field(default_factory=Protocol)

    @property
    def first_model(self) -> WorkingCopy:
        """All models explain the same classes, so any prediction is this one's."""
        return next(iter(self.models.values()))

    def requests(self, samples: Samples) -> list[Request]:
        targets = [self.targets.get(name) for name in samples.names]
        return requests(self.protocol.framed(samples), targets, self.explainers)

    def start_reading(self, samples: Samples) -> Reading:
        return Reading(self.requests(samples), samples.classes, self.models.values())

    def read(self, samples: Samples, problems: dict[str, str] | None = None) -> Batch:
        return self.start_reading(samples).finish(problems)

    def parts(self, samples: Samples) -> Iterator[Samples]:
        """The samples, as many at a time as a pass takes."""
        with batch_size_of(self.batch_size):
            size = self.batch_size or min(model.passes.size for model in self.models.values())
        return samples.split(size)

    def batches(self, samples: Samples, label: str | None, done: int = 0) -> Iterator[Batch]:
        """The readable samples, under a progress bar with this label if there is one.

        While one batch is in use, the next is read.
        """
        with progress_bar(label, len(samples), done) as bar:
            for reading in one_ahead(map(self.start_reading, self.parts(samples))):
                if (batch := reading.finish(self.problems)).names:
                    yield batch
                bar.update(len(reading.wanted))

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """The block works on one batch, and its passes are run as suits the whole job."""
        for model in self.models.values():
            model.expect(self.passes)
        with batch_size_of(self.batch_size), job_of(self.passes), remembering_logits():
            yield

    def explain(
        self, batch: Batch, model: str, explainers: list[Method]
    ) -> Iterator[Explanation | NotApplicable]:
        """Each explainer's explanation, or else why it does not apply to the model."""
        copy, first = self.models[model], self.first_model
        explanations = explain_batch(batch, copy, explainers, first)
        for done, method in enumerate(explainers, 1):
            try:
                yield next(explanations)
            except NotApplicable as error:
                add_note(f"{method.name} does not apply to {model}, so it is undefined: {error}")
                explanations = explain_batch(batch, copy, explainers[done:], first)
                yield error

    def measure(
        self, found: Explanation | NotApplicable, model: str, metrics: list[Method]
    ) -> list[np.ndarray | NotApplicable]:
        """Each metric's scores for the images, or else why there are none."""
        if isinstance(found, NotApplicable):
            return [found] * len(metrics)
        try:
            return list(score_all(found, metrics, self.sign).numpy().T) if metrics else []
        except NotApplicable as error:
            if len(metrics) > 1:  # together they share work, and one by one they show which it was
                return [x for metric in metrics for x in self.measure(found, model, [metric])]
            add_note(f"{metrics[0].name} is undefined for {model}: {error}")
            return [error]

    @standard_modes()
    def score(self, batch: Batch) -> dict[str, Scored]:
        """The scores by image. What does not apply is undefined, unless nothing asked for does."""
        columns, asked = [], []
        with self.at_work(), collecting_notes() as notes:
            for name in self.models:
                explanations = self.explain(batch, name, self.explainers)
                for method, found in zip(self.explainers, explanations, strict=True):
                    results = self.measure(found, name, self.metrics)
                    columns += results
                    asked += results if method.name in self.asked else []
            if asked and all(isinstance(result, NotApplicable) for result in asked):
                raise asked[0]  # type: ignore[misc]
            named = [batch.class_names(model, self.first_model) for model in self.models.values()]
            if self.accuracy:
                self.accuracy.observe(batch)
        blank = np.full(len(batch.names), np.nan)
        rows = np.column_stack([blank if isinstance(x, NotApplicable) else x for x in columns])
        images = zip(batch.names, rows, *named, strict=True)
        return {name: Scored(row, notes, classes) for name, row, *classes in images}

    def table(self, names: list[str], scores: Mapping[str, Scored]) -> pd.DataFrame:
        """A row per score. The images that could not be read are named, and count as undefined."""
        listed = "".join(f"\n  {name}: {why}" for name, why in list(self.problems.items())[:10])
        if len(self.problems) == len(names):
            raise XaikitError(f"None of the images can be used:{listed}")
        if self.problems:
            warnings.warn(f"{len(self.problems)} images count as undefined:{listed}", stacklevel=4)
        rows = list(product(names, self.models, _names(self.explainers), _names(self.metrics)))
        blank = Scored(
            np.full(len(rows) // len(names), np.nan), [], [[None] * 3] * len(self.models)
        )
        scored = [scores.get(name, blank) for name in names]
        table = pd.DataFrame(rows, columns=["image", "model", "explainer", "metric"])
        table["value"] = np.concatenate([image.values for image in scored])
        classes = np.array([own for image in scored for own in image.classes], object)
        classes = classes.repeat(len(self.explainers) * len(self.metrics), axis=0)
        table = table[COLUMNS].join(pd.DataFrame(classes, columns=CLASSES, dtype=table.image.dtype))
        with batch_size_of(self.batch_size):
            notes = near_chance_notes(self.accuracy.measure()) if self.accuracy else []
        notes += self._label_notes()
        notes += dict.fromkeys(note for image in scored for note in image.notes)
        notes += self._unchanged_notes(table)
        table.attrs = {"settings": self.settings(), "problems": self.problems, "notes": notes}
        return table

    def warn_of_labels(self) -> None:
        """Name the labels whose objects will be left out, while there is time to correct them."""
        if set(self.targets.values()) != {PREDICTION}:
            for note in self._label_notes():
                warnings.warn(note, stacklevel=4)

    def _label_notes(self) -> list[str]:
        effect = "Objects with these labels are not part of the explained class's ground truth."
        if set(self.targets.values()) == {PREDICTION}:
            effect = "Where no object is of the predicted class, the image's label picks the mask."
        return [
            f"The model {name} has no class for some labels: {listed(labels)}. {effect}"
            for name, labels in self.lacking.items()
            if labels
        ]

    def _unchanged_notes(self, table: pd.DataFrame) -> Iterator[str]:
        """A rank correlation of 1 on every image means that shuffling the weights did nothing."""
        tests = [m.name for m in self.metrics if m.function is parameter_randomization]
        tested = [e.name for e in self.explainers if not e.is_control]
        rows = table[table["metric"].isin(tests) & table["explainer"].isin(tested)]
        for name, values in rows.groupby("explainer", sort=False)["value"]:
            if values.min() > 1 - 1e-6:
                yield (
                    f"The map of {name} did not change at all when the model's weights were "
                    "shuffled. Either it never looks at the model, or its function closes over "
                    "a model of its own and ignores the one that it is given."
                )

    @standard_modes()
    def settings(self) -> dict[str, Any]:
        """Everything that decides the scores, apart from weights and images, as plain values."""
        models = {
            name: model.settings()
            | {"input": model.shape}
            | {"explainers": {e.name: _settings(e, model) for e in self.explainers}}
            for name, model in self.models.items()
        }
        targets = set(self.targets.values())
        settings = {
            "xaikit": __version__,
            "models": models,
            "metrics": {metric.name: metric.settings for metric in self.metrics},
            "directions": {metric.name: metric.better for metric in self.metrics},
            "controls": [e.name for e in self.explainers if e.is_control],
            "perfect": {metric.name: _perfect(metric, self.explainers) for metric in self.metrics},
            "target": "per image" if len(targets) > 1 else next(iter(targets), "label"),
            "against": self.against,
            "sign": self.sign,
            "protocol": self.protocol.name,
        }
        return json.loads(json.dumps(settings, default=_as_json))


@standard_modes()
def make_plan(
    model: nn.Module | Mapping[str, nn.Module],
    samples: Samples,
    explainers: Any,
    metrics: Any,
    batch_size: int | None = None,
    target: Any = None,
    controls: bool = True,
    sign: Sign = "absolute",
    against: Any = None,
    protocol: str | None = None,
    **settings: Any,
) -> Plan:
    """Check the request, and settle every name and setting in it."""
    if len(set(samples.names)) < len(samples):
        raise XaikitError("An image is listed twice, so its scores could not be told apart.")
    methods = resolve_all(explainers, "explainer", samples.names)
    asked = _names(methods)
    missing = [name for name in CONTROLS if controls and name not in asked]
    methods += resolve_all(missing, "explainer")
    paper, labelled = find_protocol(protocol), list(samples.all_labels())
    models = _working_copies(model, samples)
    if metrics is None:
        metrics = list(paper.metrics) or _default_metrics(models.values(), samples, labelled)
    methods = list(map(paper.version_of, methods))
    measures = list(map(paper.version_of, resolve_all(metrics, "metric")))
    if not (models and methods and measures):
        raise XaikitError("Name at least one model, one explainer and one metric.")
    for name in settings:
        _check_owner(name, methods, measures)
    methods = [_settle(method, paper.settings_of(method) | settings) for method in methods]
    methods = [_with_contrast(method, against, samples.names) for method in methods]
    measures = [_settle(method, paper.settings_of(method) | settings) for method in measures]

    target = paper.target if target is None else target
    targets = zip(samples.names, per_image(target, len(samples), "targets"), strict=True)
    chosen: dict[str, Label] = {name: label for name, label in targets if label is not None}
    tested = [e for e in methods if not e.is_control]  # so that controls change no other score
    passes = len(samples) * sum(e.passes + sum(m.passes for m in measures) for e in tested)
    plan = Plan(models, methods, measures, chosen, sign, batch_size, passes, asked=asked)
    plan.protocol = paper
    for name, copy in models.items():
        plan.lacking[name] = check_labels(copy, labelled, samples.classes, chosen)
        _check_contrasts(plan, copy, samples.names)
    first, *others = set(per_image(against, len(samples), "classes in against"))
    plan.against = "per image" if others else first
    plan.accuracy = AccuracyCheck(models, paper.framed(samples), labelled)
    return plan


def _working_copies(
    model: nn.Module | Mapping[str, nn.Module], samples: Samples
) -> dict[str, WorkingCopy]:
    if isinstance(model, Mapping):
        return {str(name): working_copy_for(net, samples) for name, net in model.items()}
    copy = working_copy_for(model, samples)
    return {copy.name: copy}


def _default_metrics(
    models: Iterable[WorkingCopy], samples: Samples, labelled: list[Labelled]
) -> list[str]:
    names = list(DEFAULT_METRICS)
    if all(model.labels.count == 1 for model in models):
        names.remove("class_correlation")
    has_masks = any(objects for _, _, objects in labelled)
    with suppress(UnreadableSample):  # a Dataset's list of labels leaves its masks out
        has_masks = has_masks or bool(next(samples.items()).objects)
    return [*names, *WITH_MASKS] if has_masks else names


def _perfect(metric: Method, explainers: list[Method]) -> dict[str, str]:
    """The controls that cannot lose on the metric, under their names in this run, and why."""
    declared = {e.name: getattr(e.function, "__name__", "") for e in explainers if e.is_control}
    return {name: metric.perfect[own] for name, own in declared.items() if own in metric.perfect}


def _settings(explainer: Method, model: WorkingCopy) -> dict[str, Any]:
    try:
        return settings_used(explainer, model)
    except NotApplicable:  # it found no layer, which the notes say
        return explainer.settings


def _settle(method: Method, settings: dict[str, Any]) -> Method:
    """The method with those of the run's settings that it has, and has not chosen itself."""
    free = method.settings.keys() - method.chosen.keys()
    method = method.using(**{name: value for name, value in settings.items() if name in free})
    if method.reversed_by in free and method.better != method.direction:  # its name must say so
        return configure(method, **{method.reversed_by: True})  # type: ignore[arg-type]
    return method


def _with_contrast(method: Method, against: Any, names: list[str]) -> Method:
    """The explainer with the run's `against`, unless it has chosen its own."""
    if against is not None and "against" not in method.chosen:
        method = method.using(against=against)
    if method.against is None:
        return method
    return replace(method, rows={name: row for row, name in enumerate(names)})


def _check_contrasts(plan: Plan, model: WorkingCopy, names: list[str]) -> None:
    """Refuse a class that the model lacks, or that is the chosen target of every image."""
    for method in (e for e in plan.explainers if e.against is not None):
        pairs = zip(names, checked_contrasts(method, model, len(names)), strict=True)
        if all(model.labels.find(plan.targets.get(name, -1)) == [x] for name, x in pairs):  # type: ignore[arg-type]
            raise XaikitError(f"against is the target itself, so {method.name} has no contrast.")


def _names(methods: list[Method]) -> list[str]:
    return [method.name for method in methods]


def _check_owner(setting: str, explainers: list[Method], metrics: list[Method]) -> None:
    """A setting given for the whole run must belong to explainers, or else to metrics."""
    known = sorted({name for method in explainers + metrics for name in method.settings})
    if setting not in known:
        raise XaikitError(unknown("setting", setting, [*known, *OPTIONS]))
    by_explainers = [e.name for e in explainers if setting in e.settings.keys() - e.chosen]
    by_metrics = [m.name for m in metrics if setting in m.settings.keys() - m.chosen]
    if by_explainers and by_metrics and setting != "seed":
        raise XaikitError(
            f"Both {by_explainers[0]} and {by_metrics[0]} have a setting {setting!r}. Say which "
            f"you mean, as in '{by_explainers[0]}({setting}=...)'."
        )


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return f"tensor {tuple(value.shape)} {digest(as_tensor(value)):016x}"
    if isinstance(value, np.generic):
        return value.item()
    return getattr(value, "__qualname__", type(value).__qualname__)
