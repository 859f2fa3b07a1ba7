"""Reading samples into batches, in several threads and ahead of the model."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xaikit.core.errors import UnreadableSample
from xaikit.core.methods import Method
from xaikit.evaluation.adapters import read_map
from xaikit.evaluation.batch import Batch, Entry, view_of
from xaikit.model.identity import OWN_CODE, describe
from xaikit.model.working import WorkingCopy
from xaikit.samples.containers import Label, Sample, Samples, per_image

Problems = dict[str, str]  # why, for each image that cannot be read


class Request(NamedTuple):
    """One image that is still to be decoded."""

    name: str
    sample: Sample
    target: Label
    heatmaps: dict[str, Tensor]  # those that are stored, by explainer


def read_batch(
    samples: Samples,
    models: Iterable[WorkingCopy],
    target: Any = None,
    explainers: Sequence[Method] = (),
    problems: Problems | None = None,
) -> Batch:
    """Read the samples. If `problems` is given, unreadable ones are noted there and left out."""
    return Reading(requests(samples, target, explainers), samples.classes, models).finish(problems)


def read_batches(
    samples: Samples, model: WorkingCopy, target: Any = None, explainers: Sequence[Method] = ()
) -> Iterator[Batch]:
    """The samples, as many at a time as a pass takes. While one is in use, the next is read."""
    targets, size = per_image(target, len(samples), "targets"), model.passes.size
    parts = (slice(start, start + size) for start in range(0, len(samples), size))
    wanted = (requests(samples[part], targets[part], explainers) for part in parts)
    for reading in one_ahead(Reading(some, samples.classes, [model]) for some in wanted):
        yield reading.finish(None)


def requests(samples: Samples, target: Any, explainers: Sequence[Method]) -> list[Request]:
    """Fetch the samples. That may run a user's Dataset, and so is never left to another thread."""
    found = []
    for index, chosen in enumerate(per_image(target, len(samples), "targets")):
        name = samples.names[index]
        try:
            sample = next(samples[index : index + 1].items())
        except UnreadableSample as error:
            sample = Sample(torch.empty(0), fault=str(error))
        stored = {e.name: read_map(e.heatmaps[name]) for e in explainers if e.heatmaps}
        found.append(Request(name, sample, chosen, stored))
    return found


class Reading:
    """Photos that are being decoded in the background."""

    def __init__(
        self, wanted: list[Request], classes: list[str] | None, models: Iterable[WorkingCopy]
    ) -> None:
        self.wanted, self.classes = wanted, classes
        self.views = {view_of(model): model for model in models}
        self.pool = ThreadPoolExecutor(torch.get_num_threads())
        # Tensors need no decoding. A transform that the user wrote may not be safe in threads.
        has_photos = not all(isinstance(request.sample.source, Tensor) for request in wanted)
        transforms = [model.transform for model in self.views.values()]
        in_threads = has_photos and len(wanted) > 1 and OWN_CODE not in describe(*transforms)
        self.results = (self.pool.map if in_threads else map)(self._read, wanted)

    def finish(self, problems: Problems | None) -> Batch:
        batch = Batch(self.classes, [], [])
        try:
            for request, result in zip(self.wanted, self.results, strict=True):
                if isinstance(result, Entry):
                    batch.names.append(request.name)
                    batch.entries.append(result)
                elif problems is None:
                    raise UnreadableSample(f"{request.name}: {result}") from result
                else:
                    problems[request.name] = str(result)
        finally:
            self.pool.shutdown(cancel_futures=True)
        return batch

    def _read(self, request: Request) -> Entry | UnreadableSample:
        pictures = {}
        for view, model in self.views.items():
            try:
                image, _ = pictures[view] = request.sample.read(model.shape, model.transform)
            except UnreadableSample as error:
                return error
            if image.shape != model.shape:
                return UnreadableSample(f"Its shape is {tuple(image.shape)}, not {model.shape}.")
        return Entry(request.sample.label, request.target, pictures, request.heatmaps)


def one_ahead(readings: Iterator[Reading]) -> Iterator[Reading]:
    """Each reading, once the next has been started."""
    current = next(readings, None)
    while current:
        following = next(readings, None)
        yield current
        current = following
