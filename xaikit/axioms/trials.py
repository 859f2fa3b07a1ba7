"""One try at breaking an axiom, and how a real breach is told from error and noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from xaikit.core.errors import NotApplicable
from xaikit.core.methods import Method
from xaikit.core.randomness import digest
from xaikit.evaluation.explanation import attribute
from xaikit.model.fills import filler
from xaikit.model.working import WorkingCopy

TOLERANCE = 0.01  # a smaller gap is not pursued
ROUNDING = 1e-5  # of the numbers that were added up
NUDGE = 1e-6  # of the largest input value: above float32's rounding, and far below what matters
LARGE, SMALL = 50_000, 1000  # values in one input: more is a photo, and fewer a toy
CHANCE = 1e-5  # that noise passes for a breach, at each look
SURELY_NOISE, SURELY_REAL = 1.5, 6  # standard errors between the mean gap and zero
Judgement = tuple[bool, float, str]  # whether a gap is excused, how much of it is left, and why


@dataclass(frozen=True)
class Example:
    """One input, as a batch of one, and the class to explain."""

    name: str
    x: Tensor
    target: Tensor
    given: bool = True  # one of the user's samples, rather than made from one


@dataclass
class Candidate:
    """The explainer under test. It remembers its answers."""

    method: Method
    fill: Any
    answers: dict[tuple, Tensor] = field(default_factory=dict)

    def baseline(self, model: WorkingCopy, x: Tensor) -> Tensor:
        return filler(model, x, self.fill)

    def explain(self, model: WorkingCopy, x: Tensor, target: Tensor, start: Any = None) -> Tensor:
        """The attribution. `start` holds the baseline still, where it would follow the image."""
        method, key = self.method, (model, digest(x, target, x if start is None else start))
        can_take = method.trusted or isinstance(self.fill, Tensor)
        if start is not None and can_take and "baseline" in method.settings:
            method = method.using(baseline=start)
        if key not in self.answers:
            inputs = model.as_input(x), target.to(model.device)  # a twin may have its own device
            self.answers[key] = attribute(method, model, *inputs).to(x)
        if not self.answers[key].isfinite().all():
            raise NotApplicable(f"{method.name} gave attributions that are not finite.")
        return self.answers[key]

    def in_logits(self, model: WorkingCopy, x: Tensor, target: Tensor) -> Tensor:
        """Rule-based explainers share out a relevance of 1 or -1, which stands for the logit."""
        attribution = self.explain(model, x, target)
        if not (self.method.propagates or self.method.starts_signed):
            return attribution
        logit = model.logit(x, target)
        return (logit.abs() if self.method.starts_signed else logit) * attribution

    @property
    def steps(self) -> int | None:
        """The number of steps, if the explainer approximates an integral."""
        return self.method.settings.get("steps", self.method.settings.get("n_steps"))

    def with_steps(self, steps: int) -> "Candidate":
        name = "steps" if "steps" in self.method.settings else "n_steps"
        return Candidate(replace(self.method, chosen=self.method.chosen | {name: steps}), self.fill)


@dataclass
class Evidence:
    """What the explainer gave and what the axiom requires, with all that is needed to show it."""

    found: Tensor
    required: Tensor
    story: str
    models: list[WorkingCopy]
    inputs: dict[str, Tensor]
    attributions: dict[str, Tensor]
    rounding: float = 0.0

    @property
    def gap(self) -> float:
        """Their distance over the larger of them: 0 if equal, 1 if one is zero, 2 if opposite."""
        distance = float((self.found - self.required).abs().sum())
        return 0.0 if distance <= self.rounding else distance / self.size

    @property
    def size(self) -> float:
        return float(max(self.found.abs().sum(), self.required.abs().sum()))


@dataclass(frozen=True)
class Trial:
    example: Example
    what: str
    measure: Callable[[Candidate, Tensor, Tensor], Evidence]  # on an input and a target
    tolerance: float = TOLERANCE

    def run(self, candidate: Candidate, nudge: Tensor | float = 0) -> Evidence:
        return self.measure(candidate, self.example.x + nudge, self.example.target)


def judge(candidate: Candidate, trial: Trial, evidence: Evidence, seed: int) -> Judgement:
    gap, note = evidence.gap, ""
    if gap <= trial.tolerance:
        return True, gap, note
    has_path = "baseline" in evidence.inputs
    if has_path and candidate.steps:
        excused, gap, note = by_quadrature(candidate, trial, evidence)
        if excused:
            return True, gap, note
    elif has_path and not candidate.method.trusted and by_hidden_steps(trial, evidence):
        advice = "Give the function a parameter `steps` for a closer look."
        return True, gap, f"A gap of {gap:.1%} may be quadrature error. {advice}"
    if by_chance(candidate, trial, seed):
        return True, gap, f"A gap of {gap:.1%} cannot be told from sampling or rounding."
    return False, gap, note


def by_quadrature(candidate: Candidate, trial: Trial, first: Evidence) -> Judgement:
    """Double the steps, to see whether too few explain the gap.

    The gap is real only if it is far larger than both the changes that the last two doublings
    made and the error of a plain midpoint sum on the same path.
    """
    own = candidate.steps or 0
    limit = 128 if trial.example.x.numel() > LARGE else 512
    steps, sums = max(own, 16), [first]
    while len(sums) < 3 or steps < limit:
        steps *= 2
        last = trial.run(candidate.with_steps(steps))
        sums.append(last)
        note = f"The gap is {first.gap:.1%} at {own} steps and {last.gap:.1%} at {steps}"
        if last.gap <= TOLERANCE:
            return True, last.gap, f"{note}: quadrature error."
    moves = torch.stack([evidence.found for evidence in sums[-3:]]).diff(dim=0).abs().max()
    excess = (last.gap - TOLERANCE) * last.size
    if excess > 2 * moves and excess > 2 * _midpoint_sum(last, trial.example.target, steps)[1]:
        return False, first.gap, f"{note}, so more steps do not close it."
    return True, last.gap, f"{note}: within the quadrature error of this path."


def by_hidden_steps(trial: Trial, evidence: Evidence) -> bool:
    """Whether a function without a `steps` setting is a path integral, as complete as one can ask.

    It must resemble a midpoint sum of 32 steps, and miss by no more than such a sum may.
    """
    integral, error = _midpoint_sum(evidence, trial.example.target, 32)
    found = evidence.attributions["attribution"]
    integral = integral.sum_to_size(found.shape)
    resembles = (found * integral).sum() > 0.8 * found.norm() * integral.norm()
    return bool(resembles) and (evidence.gap - TOLERANCE) * evidence.size <= 2 * error


def _midpoint_sum(evidence: Evidence, target: Tensor, steps: int) -> tuple[Tensor, float]:
    """Integrated Gradients, and its error in the sum plus the spread of its steps' errors."""
    (model,), x, start = evidence.models, evidence.inputs["input"], evidence.inputs["baseline"]
    step, integral, claimed = (x - start) / steps, torch.zeros_like(x), []
    midpoints = (start + (i + 0.5) * step for i in range(steps))
    for gradient in model.each(model.gradient, midpoints, target):
        integral += gradient * step
        claimed.append((gradient * step).sum())
    logits = model.each(model.logit, (start + i * step for i in range(steps + 1)), target)
    errors = torch.stack(claimed) - torch.cat(list(logits)).diff()
    return integral, float(errors.sum().abs() + errors.norm())


def by_chance(candidate: Candidate, trial: Trial, seed: int) -> bool:
    """Whether the gap is noise: it does not persist on inputs that differ in their last digits.

    Such a nudge gives a random explainer new draws, and settles anew each ReLU kink and each
    max-pool tie that rounding decides. A real breach stays, and passes a t-test.
    """
    x, random = trial.example.x, torch.Generator().manual_seed(seed)
    residuals, sizes = [], []
    # On a small network a random function has few outcomes, and may repeat one many times.
    least = 3 if candidate.method.trusted or x.numel() > SMALL else 64
    for count in range(1, max(least, 16) + 1):
        nudge = NUDGE * (x.abs().max() or 1) * torch.randn(x.shape, generator=random).to(x)
        evidence = trial.run(candidate, nudge)
        residuals.append((evidence.found - evidence.required).flatten() * (evidence.gap > 0))
        sizes.append(evidence.size)
        table = torch.stack(residuals).cpu().double()
        if table.mean(0).abs().sum() <= trial.tolerance * sum(sizes) / count:
            return True
        if count >= least:
            standard_errors = float(table.mean(0).norm() / table.std(0).norm()) * math.sqrt(count)
            if standard_errors < SURELY_NOISE:
                return True
            if standard_errors > max(SURELY_REAL, stats.t.isf(CHANCE / 2, count - 1)):
                return False
    return True
