"""`recommend`: which explainer to trust for a model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from xaikit.analysis.candidates import entrants
from xaikit.analysis.race import CONTROLS, GAIN, Judge, Standings, confirm, race
from xaikit.analysis.verdict import FEWEST, Recommendation, verdict
from xaikit.core.deadline import until
from xaikit.core.errors import XaikitError
from xaikit.core.isolation import standard_modes
from xaikit.core.notes import collecting_notes
from xaikit.evaluation.accuracy import near_chance_notes
from xaikit.evaluation.batch import PREDICTION, as_samples, working_copy_for
from xaikit.evaluation.plan import make_plan
from xaikit.model.working import remembering_logits

RACE_ENDS, CONFIRMATION_ENDS = 0.7, 0.95  # as shares of the time; the verdict has the rest
PASSES = 5000  # of the model, roughly


@standard_modes()
def recommend(
    model: nn.Module,
    samples: Any,
    seconds: float = 120,
    explainers: Any = None,
    *,
    seed: int = 0,
    target: Any = PREDICTION,
    progress: bool | Callable[[str], None] = True,
) -> Recommendation:
    """Race the explainers by relevance gain, and confirm the winner on other images.

    It needs no masks and no labels. The result displays as a verdict, and its `explainer` is what
    to give `explain`, or None if no explainer has earned trust.

    seconds: the most time to take. With less, it sees fewer images.
    explainers: those to race, as in `evaluate`. "all", the default, stands for the kit's.
    seed: decides the order of the images.
    target: the class to explain, as in `explain`. None is each image's label.
    progress: whether to show a bar, or a function to call with each line of news.
    """
    if not (isinstance(seconds, Real) and seconds > 0):
        raise XaikitError(f"seconds must be a number above 0, not {seconds!r}.")
    if not isinstance(model, nn.Module):
        raise XaikitError("recommend takes one model.")
    start, samples = time.monotonic(), as_samples(samples)
    order = np.random.default_rng(seed).permutation(sorted(samples.names)).tolist()
    half = len(order) // 2  # one half may decide the choice, and only the other may confirm it

    with _progress(progress) as announce, remembering_logits(), collecting_notes() as notes:
        announce("Getting the model ready")
        methods = entrants(explainers, working_copy_for(model, samples), samples.names)
        plan = make_plan(model, samples, [*methods, *CONTROLS], GAIN, None, target, False)
        judge = Judge(plan, samples, announce)
        # Whatever is cut short by the time limit is not in these lists, and so counts for nothing.
        rounds: list[Standings] = []
        fresh: list[str] = []
        if half >= FEWEST:
            plan.first_model.expect(PASSES)
            names = [method.name for method in methods]
            racing = race(judge, names, judge.usable(order[half:][::-1]))
            with until(start + CONFIRMATION_ENDS * seconds):
                notes += near_chance_notes(plan.accuracy.measure()) if plan.accuracy else []
                rounds.extend(islice(racing, 1))
                with until(start + RACE_ENDS * seconds):
                    rounds.extend(racing)
                if rounds and rounds[-1].running:
                    fresh.extend(confirm(judge, rounds[-1].finalists, judge.usable(order[:half])))
    is_late = time.monotonic() >= start + CONFIRMATION_ENDS * seconds
    return verdict(judge, rounds[-1] if rounds else None, fresh, is_late, target, notes)


@contextmanager
def _progress(progress: bool | Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    look: Any = {"bar_format": "{elapsed} {desc}", "leave": False, "disable": progress is not True}
    with tqdm(**look) as bar:
        yield progress if callable(progress) else bar.set_description_str
