"""Finding the most faithful explainer with few images: drop the losers early."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

import pandas as pd

from xaikit.analysis.estimates import estimated_gain
from xaikit.analysis.hurdles import HURDLES, failures
from xaikit.core.deadline import check_time
from xaikit.core.errors import NotApplicable
from xaikit.core.methods import Method
from xaikit.core.randomness import digest
from xaikit.core.statistics import LEVEL, paired_test
from xaikit.evaluation.plan import Plan
from xaikit.evaluation.registry import METRICS, configure, resolve, resolve_all
from xaikit.samples.containers import Samples

GAIN, LOCALIZATION = METRICS["relevance_gain"], METRICS["pixel_energy"]
ESTIMATE = resolve(estimated_gain, "metric")
ROAD = configure("road", shares=(0.05, 0.15, 0.3))
CONTROLS = ["center", "edges"]  # noise need not be run: its gain is 0 on average
ROUNDS = (4, *range(8, 65, 8))  # the images that the survivors have seen after each round
FEWEST_PLACES, FINALISTS = 4, 3
FIRST_LOOK, LAST_LOOK = 16, 40  # fresh images; the second look is only for an unclear result
# So many standard errors behind the leader, an explainer is out. Few images measure them poorly.
EARLY_LEAD, LATE_LEAD, LATE = 4, 1.5, 24


class Judge:
    """Scores explainers on images, and remembers every score."""

    def __init__(self, plan: Plan, samples: Samples, announce: Callable[[str], None]) -> None:
        self.plan, self.samples, self.announce = plan, samples, announce
        (self.model,) = plan.models
        self.methods = {method.name: method for method in plan.explainers}
        self.known: dict[tuple[str, str, str], float] = {}  # by image, explainer and metric
        self.originals: dict[int, str] = {}  # the images read so far, by their pixels' hash
        self.read = lru_cache(4)(lambda *images: plan.read(samples[list(images)]))
        self.stage = ""  # for the progress line
        self.refusals: dict[str, str] = {}  # by explainer, why it does not apply

    def usable(self, images: Sequence[str]) -> Iterator[str]:
        """The images that can be read. A copy of an earlier one is no new evidence."""
        for image in images:
            check_time()
            if (batch := self.plan.read(self.samples[image], self.plan.problems)).names:
                pixels = digest(batch.images(self.plan.first_model))
                if (first := self.originals.setdefault(pixels, image)) == image:
                    yield image
                else:
                    self.plan.problems[image] = f"It is the same picture as {first}."

    def score(self, explainers: list[str], metrics: list[Method], images: list[str]) -> None:
        for name in explainers:
            wanted = [(image, name, metric.name) for image in images for metric in metrics]
            new = list(dict.fromkeys(key[0] for key in wanted if key not in self.known))
            # The user's own code cannot be stopped at the time limit, so it gets little at once.
            for part in self.samples[new].split(4 if self.methods[name].trusted else 1):
                self._score_part(name, metrics, part)

    def _score_part(self, name: str, metrics: list[Method], part: Samples) -> None:
        self.announce(f"{self.stage}: {name}")
        (found,) = self.plan.explain(self.read(*part.names), self.model, [self.methods[name]])
        if isinstance(found, NotApplicable):
            self.refusals[name] = str(found)
        results = self.plan.measure(found, self.model, metrics)
        for metric, values in zip(metrics, results, strict=True):
            for i, image in enumerate(part.names):
                value = math.nan if isinstance(values, NotApplicable) else values[i]
                self.known[image, name, metric.name] = value

    def table(self, explainers: list[str], metric: Method, images: list[str]) -> pd.DataFrame:
        """The scores, with a row for each image and a column for each explainer."""
        self.score(explainers, [metric], images)
        rows = [[self.known[image, name, metric.name] for name in explainers] for image in images]
        return pd.DataFrame(rows, pd.Index(images), pd.Index(explainers), dtype=float)

    def gains(self, explainers: list[str], images: list[str], by: Method = GAIN) -> pd.DataFrame:
        """A blank map puts the pixels in a random order, whose gain is 0 on average."""
        return self.table(explainers, by, images).fillna(0)

    def failures(self, name: str, images: list[str]) -> str:
        hurdles = resolve_all(list(HURDLES), "metric")
        self.score([name], hurdles, images)
        return failures({h.function: self.table([name], h, images)[name] for h in hurdles})


@dataclass
class Standings:
    """A race after some rounds."""

    running: list[str]  # the best first
    images: list[str] = field(default_factory=list)
    gains: dict[str, pd.Series] = field(default_factory=dict)  # on the images that each has seen
    failed: dict[str, str] = field(default_factory=dict)  # why, for those that failed a hurdle

    @property
    def finalists(self) -> list[str]:
        return self.running[:FINALISTS]


def race(judge: Judge, entrants: list[str], images: Iterator[str]) -> Iterator[Standings]:
    """The standings after each round. Each round adds images, and drops the worse half."""
    now = Standings(entrants)
    for count in ROUNDS:
        if not (new := list(islice(images, count - len(now.images)))):
            return
        seen, failed = now.images + new, dict(now.failed)
        judge.stage = f"Racing {len(now.running)} explainers on {len(seen)} images"
        gains = judge.gains(now.running, seen, ESTIMATE)
        gains = gains[[name for name in now.running if name not in judge.refusals]]
        places = max(FEWEST_PLACES, math.ceil(gains.shape[1] / 2))
        running: list[str] = []
        for name in gains.mean().sort_values(ascending=False, kind="stable").index:
            if len(running) == places:
                break
            has_runner_up = len(running) >= 2
            if has_runner_up and is_behind(gains[name], gains[running[0]]):
                continue
            if why := judge.failures(name, seen[: ROUNDS[0]]):
                failed[name] = why
            else:
                running.append(name)
        now = replace(now, running=running, images=seen, failed=failed)
        now.gains = now.gains | dict(gains.items())
        yield now
        if all(is_behind(gains[name], gains[running[0]]) for name in running[1:]):
            return


def confirm(judge: Judge, finalists: list[str], images: Iterator[str]) -> Iterator[str]:
    """Score the finalists and the controls on fresh images, and yield each image that is done.

    There are two looks at the result. At each, a leader that is no better than a control has a
    chance of at most 2.5% of passing, since the test is two-sided.
    """
    done: list[str] = []
    for count, metrics in [(FIRST_LOOK, [GAIN, LOCALIZATION, ROAD]), (LAST_LOOK, [GAIN])]:
        while len(done) < count and (pair := list(islice(images, 2))):
            judge.stage = f"Confirming on fresh images, {len(done)} done"
            judge.score(finalists + CONTROLS, metrics, pair)
            done += pair
            yield from pair
        if duels_with_controls(judge, finalists[0], done)["is_won"].all():
            return


def duels_with_controls(judge: Judge, name: str, images: list[str]) -> pd.DataFrame:
    """For each control, its mean gain, the p of a paired test, and whether the explainer won."""
    controls = judge.gains(CONTROLS, images).assign(random=0.0)
    own = judge.gains([name], images)[name]
    tests = [paired_test(own, controls[control]) for control in controls]
    duels = pd.DataFrame(tests, controls.columns, ["gap", "p"]).assign(gain=controls.mean())
    return duels.assign(is_won=(duels["gap"] > 0) & (duels["p"] < LEVEL))


def is_behind(own: pd.Series, leader: pd.Series) -> bool:
    gaps = leader - own
    return bool(gaps.mean() > (LATE_LEAD if len(gaps) >= LATE else EARLY_LEAD) * gaps.sem())
