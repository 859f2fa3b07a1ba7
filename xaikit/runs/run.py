"""`make_report`: an evaluation that saves as it goes, and resumes where it stopped."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from xaikit.core.isolation import standard_modes
from xaikit.core.randomness import digest
from xaikit.evaluation.batch import as_samples
from xaikit.evaluation.plan import Plan, make_plan, progress_bar
from xaikit.model.batching import batch_size_of
from xaikit.model.identity import identify
from xaikit.model.wrapper import Model, wrap_model
from xaikit.runs.conclusion import conclusions
from xaikit.runs.report import render
from xaikit.runs.store import Store, open_store
from xaikit.samples.containers import Samples
from xaikit.summary import summarize

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scipy", "pandas", "pillow")


def make_report(
    model: nn.Module | Mapping[str, nn.Module],
    samples: Any,
    explainers: Any = "grad_cam",
    metrics: Any = None,
    folder: str | Path = "xaikit-report",
    client: Any = None,
    *,
    batch_size: int | None = None,
    progress: bool = True,
    command: str | None = None,
    **options: Any,
) -> Path:
    """Like `evaluate`, but into a folder. Returns the path of its report.html.

    Beside the report lie scores.parquet, which `load_scores` reads, scores.csv and settings.json.
    The same call resumes a run that was stopped. Any other run is refused that folder.

    client: a Dask `Client`, whose workers then do the scoring.
    command: what started the run, for the record.
    """
    samples = as_samples(samples)
    plan = make_plan(model, samples, explainers, metrics, batch_size, **options)
    plan.warn_of_labels()
    with standard_modes():  # never while waiting for workers, which may be threads that need it
        given = model.values() if isinstance(model, Mapping) else [model]
        models = dict(zip(plan.models, map(wrap_model, given), strict=True))
        identity = _identity(plan, models, samples)

    with open_store(Path(folder).expanduser()) as store:
        store.claim(identity)
        left = _unfinished(plan, samples, store, progress)
        label, done = "Scoring" if progress else None, len(samples) - len(left)
        try:
            if client is None:
                for batch in plan.batches(left, label, done):
                    store.save(batch.digests(), plan.score(batch))
            else:
                from xaikit.runs.cluster import score_on

                with progress_bar(label, len(left), done) as bar:
                    score_on(client, plan, models, left, store, bar.update)
        finally:
            # A function that counts or caches has changed by now, and is still the same one.
            store.accept(identity | {"functions": _functions(plan)})

        scores = plan.table(samples.names, store.scores())
        scores.attrs["settings"] = identity | {
            "command": command,
            "device": "Dask" if client else plan.first_model.device,
            "versions": {"python": platform.python_version()} | {x: version(x) for x in LIBRARIES},
        }
        summary = summarize(scores)
        scores.attrs["conclusions"] = conclusions(scores, summary, plan.metrics)
        store.write_scores(scores)
        drawing = tqdm(bar_format="Drawing the report", leave=False, disable=not progress)
        with drawing, batch_size_of(batch_size), standard_modes():
            return store.write("report.html", render(scores, summary, plan, samples).encode())


def _identity(plan: Plan, models: dict[str, Model], samples: Samples) -> dict[str, Any]:
    """All that decides the scores, but for each image's contents."""
    identity = plan.settings()
    for name, model in models.items():
        identity["models"][name] |= {
            "weights": f"{digest(*model.net.parameters(), *model.net.buffers()):016x}",
            "network": identify(model.net, model.output),
            "classes": model.classes,
        }
    images = {"count": len(samples), "names": identify(samples.names), "classes": samples.classes}
    return identity | {"images": images, "functions": _functions(plan)}


def _functions(plan: Plan) -> dict[str, str]:
    """The user's own code, and any settings that are not plain values."""
    return {
        f"{kind} {method.name}": identify(method.function, method.chosen)
        for kind, methods in (("explainer", plan.explainers), ("metric", plan.metrics))
        for method in methods
    }


def _unfinished(plan: Plan, samples: Samples, store: Store, progress: bool) -> Samples:
    """The samples that remain, once the finished ones are found to be unchanged."""
    saved = store.digests()
    found: dict[str, str] = {}
    finished = samples[[name in saved for name in samples.names]]
    for batch in plan.batches(finished, "Checking saved images" if progress else None):
        found.update(batch.digests())
    for name in saved:
        if found.get(name) != saved[name]:
            what = "its picture, label, mask, target or stored heatmap has changed"
            raise store.refusal(f"for {name!r}, {plan.problems.get(name, what)}")
    return samples[[name not in saved for name in samples.names]]
