"""Putting each explainer through each axiom's trials."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from torch import nn

from xaikit.axioms.checks import AXIOMS, Setup
from xaikit.axioms.results import COLUMNS, Counterexample, Verdicts
from xaikit.axioms.trials import LARGE, SMALL, Candidate, Evidence, Example, Trial, judge
from xaikit.axioms.twins import require_equal
from xaikit.core.errors import NotApplicable, XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.methods import Method
from xaikit.evaluation.batch import as_samples, working_copy_for
from xaikit.evaluation.explanation import settings_used
from xaikit.evaluation.reading import read_batch
from xaikit.evaluation.registry import resolve_all
from xaikit.model.fills import Baseline
from xaikit.model.working import WorkingCopy
from xaikit.model.wrapper import wrap_model
from xaikit.samples.containers import Samples, per_image

MOST_INPUTS = 256
NOTHING_TO_TRY = {
    "sensitivity": "No single feature was found that changes the output.",
    "implementation_invariance": "No twin could be made of this model. Supply one with twin=.",
}


@standard_modes()
def check_axioms(
    model: nn.Module,
    samples: Any,
    explainers: Any,
    axioms: str | Sequence[str] = tuple(AXIOMS),
    seed: int = 0,
    *,
    twin: nn.Module | None = None,
    baseline: Baseline | None = None,
    target: Any = None,
    inputs: int | None = None,
) -> Verdicts:
    """Search for cases on which the explainers break the axioms. A row per explainer and axiom.

    explainers: names, functions(model, images, target) or Captum classes; a dict names them.
    twin: a network with the same outputs, to compare with in place of the twins made for you.
    baseline: handed to the explainers that take one, and assumed for the others. By default
        each explainer's own, else black.
    inputs: how many of the samples to draw. By default 2 photos, 6 small images or 16 vectors.
    """
    axioms = [axioms] if isinstance(axioms, str) else list(dict.fromkeys(axioms))
    for axiom in axioms:
        if axiom not in AXIOMS:
            raise XaikitError(unknown("axiom", axiom, AXIOMS))
    if not (isinstance(seed, Integral) and 0 <= seed <= 2**32):
        raise XaikitError(f"seed must be a whole number from 0 to {2**32}, not {seed!r}.")
    if inputs is not None and not (isinstance(inputs, Integral) and 1 <= inputs <= MOST_INPUTS):
        raise XaikitError(f"inputs must be a whole number from 1 to {MOST_INPUTS}, not {inputs!r}.")
    samples, seed = as_samples(samples), int(seed)
    methods = resolve_all(explainers, "explainer", samples.names)
    if not (methods and axioms):
        raise XaikitError("Name at least one explainer and one axiom.")
    working = working_copy_for(wrap_model(model, precision="float32"), samples)
    setup = Setup(working, _examples(working, samples, target, inputs, seed), seed)
    if twin is not None:
        setup.twin = WorkingCopy(wrap_model(twin, precision="float32"), working.shape)
        require_equal(working, setup.twin, setup.inputs)

    working.expect(len(setup.examples) * len(axioms) * sum(method.passes for method in methods))
    rows, log = [], []
    for method in methods:
        candidate = _candidate(method, baseline)
        for axiom in axioms:
            try:
                row, tried = _search(setup, candidate, axiom)
            except NotApplicable as error:
                row, tried = (False, "not applicable", math.nan, 0, str(error), None), []
            rows.append((method.name, axiom, *row))
            log += [(method.name, axiom, t.example.name, t.what, e.gap) for t, e in tried]
    verdicts = Verdicts(rows, columns=COLUMNS)
    verdicts.trials = pd.DataFrame(log, columns=["explainer", "axiom", "image", "trial", "gap"])
    return verdicts


def _examples(
    model: WorkingCopy, samples: Samples, target: Any, count: Any, seed: int
) -> list[Example]:
    """Some of the samples. Too few vectors are made up to the count with random ones near them."""
    size, random = math.prod(model.shape), torch.Generator().manual_seed(seed)
    count = count or (2 if size > LARGE else 6 if size > SMALL else 16)
    chosen = sorted(torch.randperm(len(samples), generator=random)[:count].tolist())
    targets = per_image(target, len(samples), "targets")
    batch = read_batch(samples[chosen], [model], [targets[i] for i in chosen])
    images = batch.images(model)
    classes, _ = batch.targets_and_masks(model, model)
    given = list(map(Example, batch.names, images.split(1), classes.split(1)))
    examples, spread = list(given), images.abs().max() or 1
    while len(model.shape) == 1 and len(examples) < count:
        near = given[len(examples) % len(given)]
        x = near.x + spread * torch.randn(near.x.shape, generator=random).to(near.x)
        examples.append(Example(f"near {near.name} ({len(examples)})", x, near.target, given=False))
    return examples


def _candidate(method: Method, baseline: Any) -> Candidate:
    """The explainer, with the baseline that it is held to."""
    if method.against is not None:
        raise XaikitError(
            f"The axioms are about one logit, so check {method.name} without against."
        )
    if baseline is not None and "baseline" in method.settings and "baseline" not in method.chosen:
        method = method.using(baseline=baseline)
    fills = (method.settings.get("baseline"), method.chosen.get("baselines"), baseline, "black")
    return Candidate(method, next(fill for fill in fills if fill is not None))


def _search(setup: Setup, candidate: Candidate, axiom: str) -> tuple[tuple, list]:
    """The verdict's columns, and the trials with their evidence."""
    first, method = setup.examples[0], candidate.method
    candidate.explain(setup.model, first.x, first.target)  # so that the user's own fault is raised
    if method.reads_layer and not (setup.twin and axiom == "implementation_invariance"):
        layer = settings_used(method, setup.model)["layer"]  # the same one in every network
        if "@" not in "".join(layer):  # an operation without a module is numbered anew in each
            candidate = replace(candidate, method=method.using(layer=layer))
    tried: list[tuple[Trial, Evidence]] = []
    failure = ""
    for trial in AXIOMS[axiom](setup, candidate):
        try:
            tried.append((trial, trial.run(candidate)))
        except (XaikitError, AttributeError, LookupError, RuntimeError, TypeError) as error:
            failure = f"It could not run in every trial ({type(error).__name__}: {error})."
    if not tried:
        raise NotApplicable(failure or NOTHING_TO_TRY[axiom])

    worst, excuse = 0.0, ""
    suspects = sorted(tried, key=lambda pair: (not pair[0].example.given, -pair[1].gap))
    for trial, evidence in suspects:
        excused, gap, note = judge(candidate, trial, evidence, setup.seed)
        if not excused:
            found = Counterexample(axiom, candidate, trial, evidence)
            reason = f"{found.story} {note}".strip()
            return (True, "violated", gap, len(tried), reason, found), tried
        if note and (gap > worst or not excuse):
            excuse = note
        worst = max(worst, gap)
    verdict = f"no counterexample in {len(tried)} {'try' if len(tried) == 1 else 'tries'}"
    return (False, verdict, worst, len(tried), f"{excuse} {failure}".strip(), None), tried
