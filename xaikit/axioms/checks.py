"""The six axioms. Each check yields trials: cases on which the axiom says what must come out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from xaikit.axioms.trials import ROUNDING, Candidate, Evidence, Example, Trial
from xaikit.axioms.twins import make_twins
from xaikit.core.errors import NotApplicable
from xaikit.graph.layers import per_channel
from xaikit.graph.nodes import build
from xaikit.model.outputs import two_sided
from xaikit.model.working import WorkingCopy, sibling

FEATURES = 8  # features tried on the model, for each that is put to the explainer


class Rewired(nn.Module):
    """A network with a function before it and another behind it. Its layers keep their names."""

    def __init__(self, net: nn.Module, before: Callable, after: Callable) -> None:
        super().__init__()
        for name, layer in net.named_children():  # a module is known by the first name it gets
            self.add_module(name, layer)
        self._net, self._before, self._after = net, before, after

    def forward(self, x: Tensor) -> Any:
        return self._after(self._net(self._before(x)))


@dataclass
class Setup:
    """The model, the examples, and the networks made from the model, which all explainers share."""

    model: WorkingCopy
    examples: list[Example]
    seed: int
    twin: WorkingCopy | None = None  # the user's

    def features(self, count: int, draw: int = 0, allowed: Tensor | None = None) -> list[Tensor]:
        """Masks of random features: entries of a vector, or patches of an image.

        With `allowed`, only features that lie within it, and pixels if no patch does.
        """
        shape, random = self.model.shape, torch.Generator().manual_seed(1000 * self.seed + draw)
        if len(shape) != 3:
            grids = [torch.arange(self.examples[0].x.numel()).view(shape)]
        else:
            y, x = torch.arange(shape[1])[:, None], torch.arange(shape[2])
            sides = (max(1, min(shape[1:]) // 8), 1)
            grids = [(y // side * shape[2] + x // side)[None] for side in sides]
        for grid in (grid.to(self.model.device) for grid in grids):
            free = grid.unique()
            free = free if allowed is None else free[~torch.isin(free, grid[~allowed])]
            if len(free):
                chosen = free[torch.randperm(len(free), generator=random)[:count]]
                return [grid == number for number in chosen]
        return []

    @property
    def some_examples(self) -> list[Example]:
        """Half of them, for the checks that explain each many times."""
        return self.examples[: max(1, len(self.examples) // 2)]

    @cached_property
    def rebuilt(self) -> WorkingCopy:
        return sibling(self.model, build(self.model.graph), output=None)

    @property
    def inputs(self) -> Tensor:
        return torch.cat([example.x for example in self.examples])

    @cached_property
    def twins(self) -> dict[str, WorkingCopy]:
        try:
            return make_twins(self.model, self.inputs, self.seed)
        except NotApplicable as error:
            raise NotApplicable("This model has no graph. Supply a twin with twin=.") from error

    def rewired(self, before: Callable) -> WorkingCopy:
        """The model behind a function. Vectors are normalised after it, as features differ."""
        model = self.model
        if len(model.shape) == 3:
            return sibling(model, Rewired(model.net, before, lambda y: y))
        mean = per_channel(model.as_input(model.mean), model.example.ndim)
        std = per_channel(model.as_input(model.std), model.example.ndim)
        net = Rewired(model.net, lambda x: (before(x) - mean) / std, lambda y: y)
        return sibling(model, net, mean=0.0, std=1.0)

    @cached_property
    def blinded(self) -> list[tuple[Tensor, WorkingCopy]]:
        """Features, each with a model that ignores it."""
        keeps = [self.model.as_input(~mask) for mask in self.features(min(3, len(self.examples)))]
        return [(keep == 0, self.rewired(lambda x, keep=keep: x * keep)) for keep in keeps]

    @cached_property
    def mirrored(self) -> WorkingCopy:
        return self.rewired(_symmetric)

    @cached_property
    def mixed(self) -> WorkingCopy:
        """A model with each class twice: as it was, and mixed with the class before it."""
        net, pick = self.model.net, self.model.pick
        if self.model.outputs.activation:  # it ends in a softmax, which its graph drops
            with suppress(NotApplicable):
                net = self.rebuilt.net

        def mix(outputs: Any) -> Tensor:
            z = pick(outputs)
            z = z.reshape(len(z), -1)
            z = z if self.model.task == "regression" else two_sided(z)
            return torch.cat([z, 0.5 * z - 2 * z.roll(1, 1)], 1)

        return sibling(self.model, Rewired(net, lambda x: x, mix), classes=None, output=None)


def sensitivity(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """If input and baseline differ in one feature and the outputs differ, it gets attribution."""
    model = setup.model

    def pair(x: Tensor, feature: Tensor, alone: bool) -> tuple[Tensor, Tensor]:
        """The feature alone on the baseline, or the input with and without it."""
        start = candidate.baseline(model, x)
        return (x.where(feature, start), start) if alone else (x, start.where(feature, x))

    def measure(feature: Tensor, alone: bool, c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        x, start = pair(x, feature, alone)
        here, there = model.logit(torch.cat([x, start]), target)
        a = c.explain(model, x, target, start)
        story = (
            f"Input and baseline differ only in {_name(feature)}. The output goes from "
            f"{there:.4g} to {here:.4g}, yet that feature gets no attribution."
        )
        noticed = (here - there) * (a * feature).any()
        inputs = {"baseline": start, "input": x}
        return Evidence(noticed, here - there, story, [model], inputs, {"attribution": a})

    for draw, example in enumerate(setup.examples):
        x, target = example.x, example.target
        searches = {True: setup.features(FEATURES, draw)}
        # An explainer that takes no baseline must hold for any: also for the input without one
        # feature that got no attribution. A user's function may have its baseline built in.
        if "baseline" not in candidate.method.settings and not candidate.steps:
            start, ignored = candidate.baseline(model, x), candidate.explain(model, x, target) == 0
            ignored = ignored[0].all(0, keepdim=True) if ignored.ndim == 4 else ignored[0]
            with suppress(NotApplicable):  # a function may divide by zero on the baseline
                if candidate.method.trusted or candidate.explain(model, start, target).any():
                    searches = {False: setup.features(FEATURES, draw, ignored)} | searches
        for alone, features in searches.items():
            if pairs := [torch.cat(pair(x, feature, alone)) for feature in features]:
                logits = model.logit(torch.cat(pairs), target).view(-1, 2)
                changes = logits.diff().abs()[:, 0] - 10 * ROUNDING * logits.abs().amax(1)
                if changes.max() > 0:
                    feature = features[int(changes.argmax())]
                    yield Trial(example, _name(feature), partial(measure, feature, alone))


def implementation_invariance(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """Networks with equal outputs on all inputs get equal attributions."""

    def measure(name: str, c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        models = [setup.model, twins[name]]
        a, b = (c.explain(model, x, target) for model in models)
        story = f"The model and a twin ({name}) give the same outputs, but other attributions."
        shown = {"on the model": a, f"on the twin: {name}": b}
        return Evidence(b, a, story, models, {"input": x}, shown)

    if setup.twin:
        twins, examples = {"supplied": setup.twin}, setup.examples
    else:
        twins, examples = setup.twins, setup.some_examples
        if not candidate.method.trusted:  # it may hook modules that a graph spells as functions
            twins = {"rebuilt from its graph": setup.rebuilt} | twins
    return (Trial(example, name, partial(measure, name)) for example in examples for name in twins)


def completeness(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """The attributions add up to F(x) - F(baseline)."""
    model = setup.model

    def measure(c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        start, a = c.baseline(model, x), c.in_logits(model, x, target)
        here, there = model.logit(torch.cat([x, start]), target)
        story = (
            f"The attributions add up to {a.sum():.4g}, but the output changes by "
            f"{here - there:.4g} from the baseline to the input."
        )
        rounding = ROUNDING * float(here.abs() + there.abs() + a.abs().sum())
        inputs = {"baseline": start, "input": x}
        return Evidence(a.sum(), here - there, story, [model], inputs, {"attribution": a}, rounding)

    tolerance = 0.01 if candidate.steps else 0.001
    return (Trial(example, "", measure, tolerance) for example in setup.examples)


def dummy(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """A feature that the output never depends on gets no attribution."""

    def measure(feature: Tensor, blind: Any, c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        a = c.explain(blind, x, target, c.baseline(setup.model, x))
        story = f"The model was rewired to ignore {_name(feature)}, which still gets attribution."
        shown = {"attribution": a, "on the ignored feature": a * feature}
        return Evidence(a, a * ~feature, story, [blind], {"input": x}, shown)

    for example, (feature, blind) in zip(setup.examples, cycle(setup.blinded)):
        yield Trial(example, _name(feature), partial(measure, feature, blind), tolerance=1e-6)


def linearity(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """The attribution for a F + b G is a times that for F, plus b times that for G."""
    model, count = setup.mixed, setup.model.labels.count

    def measure(c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        other = (target - 1) % count
        f, g, whole = (c.in_logits(model, x, index) for index in (target, other, target + count))
        story = (
            f"With F and G the logits of classes {int(target)} and {int(other)}, the "
            "attribution for 0.5 F - 2 G is not the same mix of their attributions."
        )
        shown = {"attribution of the mix": whole, "mix of the attributions": 0.5 * f - 2 * g}
        rounding = ROUNDING * float(f.abs().sum() + g.abs().sum())
        return Evidence(whole, 0.5 * f - 2 * g, story, [model], {"input": x}, shown, rounding)

    return (Trial(example, "", measure) for example in setup.some_examples)


def symmetry(setup: Setup, candidate: Candidate) -> Iterator[Trial]:
    """Features that the model treats alike, with equal values and baselines, get equal shares."""
    if setup.model.shape[-1] < 2:
        raise NotApplicable("Symmetry needs two features to swap.")

    def measure(c: Candidate, x: Tensor, target: Tensor) -> Evidence:
        x, start = _symmetric(x), _symmetric(c.baseline(setup.model, x))
        a = c.explain(setup.mirrored, x, target, start)
        story = (
            "The model was rewired to see only the mean of each feature and its mirror image. "
            "The input is its own mirror image, but the attribution is not."
        )
        shown = {"attribution": a, "its mirror image": a.flip(-1)}
        return Evidence(a, a.flip(-1), story, [setup.mirrored], {"input": x}, shown)

    return (Trial(example, "", measure) for example in setup.examples)


AXIOMS = {
    check.__name__: check
    for check in (sensitivity, implementation_invariance, completeness, dummy, linearity, symmetry)
}


def _symmetric(x: Tensor) -> Tensor:
    return (x + x.flip(-1)) / 2


def _name(feature: Tensor) -> str:
    if feature.ndim != 3:
        return f"x{int(feature.flatten().nonzero()) + 1}"
    (_, top, left), (_, bottom, right) = feature.nonzero()[[0, -1]].tolist()
    size = f"{bottom - top + 1} × {right - left + 1} patch" if feature.sum() > 1 else "pixel"
    return f"the {size} at row {top}, column {left}"
