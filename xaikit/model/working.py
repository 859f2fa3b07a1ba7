"""The private copy of a model, which explainers and metrics are handed."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx, nn

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.isolation import Intercept, private_copy, trial_run
from xaikit.core.precision import current_precision
from xaikit.core.randomness import digest, global_seed, probe
from xaikit.graph.capture import TOLERANCE, capture, difference
from xaikit.graph.kernels import with_frozen_weights, with_right_gradient
from xaikit.graph.layers import channels_last
from xaikit.graph.optimize import optimize
from xaikit.graph.walk import Hook, run
from xaikit.model.batching import Passes, suitable_size
from xaikit.model.classes import Classes
from xaikit.model.declared import head_width
from xaikit.model.inputs import why_it_fails
from xaikit.model.large_jobs import (
    GRADIENT_SCALE,
    is_as_exact,
    is_large_job,
    jobs_precision,
    with_float32_head,
)
from xaikit.model.outputs import EXPLAIN_FEATURES, NO_HEAD, Output, two_sided, with_wild_layers
from xaikit.model.wrapper import Model
from xaikit.samples.images import Shape

# A fast copy takes as long to build, per module, as it saves on so many bytes of activations.
BREAK_EVEN, GPU_BREAK_EVEN = 300_000_000, 5_000_000_000
GRADIENT_TOLERANCE = 0.01  # of its length: rounding alone flips a few ReLUs in a large network
MOST_LOGITS = 20_000_000  # that are remembered while scoring
_KNOWN_LOGITS: ContextVar[dict | None] = ContextVar("known_logits", default=None)


class WorkingCopy(Model):
    """A copy of a model in eval mode, on the fastest device, for inputs of one shape.

    Calling it runs the network as its author wrote it. `logits` and `gradient` take any number
    of images, and may take a faster route to the same numbers.

    Unless it is made `for_user` code, its weights are frozen and lie channels-last in memory.
    """

    def __init__(self, model: Model, shape: Shape, for_user: bool = False) -> None:
        is_double = next(model.parameters(), model.mean).dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        device = model.device or _best_device(is_double)
        net = private_copy(model.net).to(device, dtype).to(memory_format=torch.contiguous_format)
        super().__init__(net, **model.options())
        self.device, self.dtype, self.shape = device, dtype, tuple(shape)
        self.mean, self.std = self.mean.to(device), self.std.to(device)
        self.example = self.as_input(probe(2, self.shape))
        self.is_for_user = for_user
        self.fast_graph: fx.Graph | None = None
        self._graph: fx.Graph | str | None = None  # or why there is none
        self._break_even = math.inf  # the passes that repay a fast copy
        self._float16_suits: dict[tuple, bool] = {}  # by the work and the TF32 setting
        self.takes_channels_last = self.is_frozen = False

        self._check_statistics()
        logits = self._measure()
        self._try_shortcuts(logits, freeze=not for_user)
        names = self.classes
        if names and len(names) == self.outputs.width < self.outputs.count:  # one logit, one name
            names = [f"not {names[0]}", names[0]]
        self.labels = Classes(self.outputs.count, names)

    # What explainers and metrics call

    def forward(self, images: Tensor, layout: Callable | None = None) -> Tensor:
        with Intercept(with_right_gradient):
            return self.outputs.to_logits(super().forward(images, layout)).to(images.device)

    def logits(self, images: Tensor) -> Tensor:
        """The logits (N, classes)."""
        known = _KNOWN_LOGITS.get()
        # Hashing would stall a GPU, and a user's code may change the weights at any time.
        if known is None or not images.is_cpu or self.is_for_user:
            return self._compute_logits(images)
        if len(known) * self.labels.count > MOST_LOGITS:
            known.clear()
        keys = [(self, digest(image)) for image in images]
        if new := {key: i for i, key in enumerate(keys) if key not in known}:
            unknown = images if len(new) == len(keys) else images[list(new.values())]
            known.update(zip(new, self._compute_logits(unknown), strict=True))
        return torch.stack([known[key] for key in keys])

    def _compute_logits(self, images: Tensor) -> Tensor:
        return self.passes.run(partial(self._at_jobs_precision, self._logits), images.detach())

    def _logits(self, images: Tensor, in_float16: bool = False) -> Tensor:
        return self.one_pass(images, in_float16=in_float16).detach()

    def logit(self, images: Tensor, target: Tensor) -> Tensor:
        """The target's logit for each image. One target serves them all."""
        return select(self.logits(images), target)

    def confidences(self, images: Tensor) -> Tensor:
        """The probability (N, classes) of every class. A regressor's values stand in for it."""
        return self.outputs.to_probabilities(self.logits(images))

    def confidence(self, images: Tensor, target: Tensor) -> Tensor:
        """The target's probability for each image."""
        return select(self.confidences(images), target)

    def log_odds(self, images: Tensor, target: Tensor) -> Tensor:
        """The target's log(p / (1 - p)), which tells apart probabilities that round to 0 or 1."""
        logits = self.logits(images)
        return self.outputs.log_odds(logits, target.to(logits.device).expand(len(images)))

    def gradient(self, images: Tensor, target: Tensor) -> Tensor:
        """The gradient of the target's logit by each image."""
        compute = partial(self._at_jobs_precision, self._gradient)
        return self.passes.run(compute, images, target.to(images.device).expand(len(images)))

    def _gradient(self, images: Tensor, target: Tensor, in_float16: bool = False) -> Tensor:
        x = images.detach().requires_grad_()
        logit = select(self.one_pass(x, in_float16=in_float16), target)
        if in_float16:
            return derivative(GRADIENT_SCALE * logit, x) / GRADIENT_SCALE
        return derivative(logit, x)

    def _at_jobs_precision(self, compute: Callable, images: Tensor, *target: Tensor) -> Tensor:
        with jobs_precision(images):
            if is_large_job(images) and self._suits_float16(compute, *target):
                result = compute(images, *target, True)
                if result.isfinite().all():  # or else these images overflow it
                    return result
            return compute(images, *target)

    def _suits_float16(self, compute: Callable, *target: Tensor) -> bool:
        if not self.fast_graph or self.precision != "float32" or self.dtype != torch.float32:
            return False
        key = (compute.__name__, *current_precision())
        if key not in self._float16_suits:
            images = self.as_input(probe(8, self.shape))
            classes = [torch.arange(8).to(x) % self.labels.count for x in target]
            check = partial(getattr(self.plain, compute.__name__), images, *classes)
            self._float16_suits[key] = is_as_exact(check)
        return self._float16_suits[key]

    def each(self, measure: Callable, frames: Iterable[Tensor], target: Tensor) -> Iterator[Tensor]:
        """`measure(frame, target)` for one frame after another, such as `model.gradient` along a
        path. A frame holds one version of every image. As many as fit share a pass."""
        frames = iter(frames)
        while group := list(islice(frames, max(1, self.passes.size // len(target)))):
            together = torch.cat(group) if len(group) > 1 else group[0]
            yield from measure(together, target.repeat(len(group))).split(len(target))

    @property
    def plain(self) -> "WorkingCopy":
        """The model without any contrast. What is measured on it holds for its contrasts too."""
        return self

    def as_input(self, images: Tensor) -> Tensor:
        return images.to(self.device, self.dtype)

    def graph_input(self, images: Tensor) -> Tensor:
        return channels_last(self.normalize(images.to(self.device)))

    @property
    def graph(self) -> fx.Graph:
        """The graph from `graph_input` to the logits. Clone it before rewriting it."""
        if self._graph is None:
            try:
                self._graph = capture(self.net, self.normalize(self.example), self.pick)
                self.outputs.end_in_scores(self._graph, self.example)
                self._logits_at_capture = self._pass_as_written(self.example[:1]).detach()
            except NotApplicable as error:
                self._graph = str(error)
        if isinstance(self._graph, str):
            raise NotApplicable(self._graph)
        return self._graph

    @cached_property
    def graph_has_own_gradient(self) -> bool:
        """A graph holds the forward pass only, so it misses a custom backward pass or hook."""
        return self._agrees_with(self.graph)

    def has_stale_graph(self) -> bool:
        """The network shares its code with the user's, and so follows whatever that reads."""
        if not isinstance(self._graph, fx.Graph):
            return False
        return not torch.equal(self._pass_as_written(self.example[:1]), self._logits_at_capture)

    # The fast copy

    def one_pass(
        self, images: Tensor, fast: bool = True, hook: Hook | None = None, in_float16: bool = False
    ) -> Tensor:
        """The logits, through the fast graph if there is one. Only that graph calls the hook."""
        dtype = torch.float16 if in_float16 else torch.bfloat16
        with torch.autocast(images.device.type, dtype, in_float16 or self.precision == "bfloat16"):
            if fast and self.fast_graph:
                graph = with_float32_head(self.fast_graph) if in_float16 else self.fast_graph
                scores = run(graph, self.graph_input(images), hook=hook)
                return self.outputs.to_logits(scores).to(images.device, self.dtype)
            return self._pass_as_written(images).to(self.dtype)

    def _pass_as_written(self, images: Tensor) -> Tensor:
        with Intercept(with_frozen_weights) if self.is_frozen else nullcontext():
            return self(images, channels_last if self.takes_channels_last else None)

    def expect(self, passes: float) -> None:
        """Get ready for so many images' passes: build the fast copy, if they will repay it."""
        if passes > self._break_even:
            self._break_even = math.inf  # it is tried only once
            with suppress(NotApplicable):
                graph = optimize(self.graph)
                self.fast_graph = graph if self._agrees_with(graph) else None

    def _agrees_with(self, graph: fx.Graph) -> bool:
        """Whether the graph gives the network's logits, and their gradient by the input."""
        x = self.example.clone().requires_grad_()
        results = self.outputs.to_logits(run(graph, self.graph_input(x))), self._pass_as_written(x)
        if not difference(*results) <= TOLERANCE:
            return False
        mix = self.as_input(probe(2, (self.labels.count,))) - 0.5  # so that every class counts
        found, expected = (derivative(logits * mix, x) for logits in results)
        return bool((found - expected).norm() <= GRADIENT_TOLERANCE * expected.norm())

    # Setting up

    def _check_statistics(self) -> None:
        if not {len(self.mean), len(self.std)} <= {1, self.shape[0]}:
            raise XaikitError(
                f"The inputs have {self.shape[0]} channels, but mean has {len(self.mean)} values "
                f"and std has {len(self.std)}."
            )
        if len(self.shape) == 3 and self.mean.max() > 2:
            raise XaikitError("mean and std are for images in [0, 1]. Divide them by 255.")

    def _measure(self) -> Tensor:
        """Run the network to learn what it returns and how large it is. Returns its logits."""
        weights = {w.data_ptr(): w.nbytes for w in (*self.net.parameters(), *self.net.buffers())}
        activations = [self.example[0].nbytes]

        def note(tensor: Tensor) -> None:
            if tensor.data_ptr() not in weights:
                activations.append(tensor.nbytes // len(self.example))

        try:
            with trial_run(note):
                scores, activation = self.scores(self.example)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            if isinstance(error, XaikitError):
                raise
            raise why_it_fails(self, self.shape, error) from error
        self._check_scores(scores)
        if isinstance(self.net, torch.jit.ScriptModule):  # its calls cannot be seen
            activation = "earlier"
        with trial_run():
            self.outputs = Output.measure(scores, activation, self.task, self._extreme_scores())

        norms = (layer for layer in self.net.modules() if isinstance(layer, nn.BatchNorm2d))
        mixes_images = any(norm.running_mean is None for norm in norms)
        size = suitable_size(self.example, activations, sum(weights.values()))
        self.passes = Passes(size, limit=1 if mixes_images else None)
        cost = GPU_BREAK_EVEN if self.example.is_cuda else BREAK_EVEN
        self._break_even = cost * len(list(self.net.modules())) / sum(activations)
        scores = scores.detach() if self.task == "regression" else two_sided(scores.detach())
        return self.outputs.to_logits(scores)

    def _check_scores(self, scores: Tensor) -> None:
        if head_width(self.net) == 0 and self.task != "regression":
            raise XaikitError(NO_HEAD, EXPLAIN_FEATURES)
        if not scores.isfinite().all():
            damaged = [name for name, x in self.net.state_dict().items() if _has_nan(x)]
            cause = f"{damaged[0]} holds NaN: did training diverge?" if damaged else ""
            raise XaikitError(f"The model returns NaN or infinity. {cause}".strip())

    def _extreme_scores(self) -> Iterator[Tensor]:
        for _ in range(4):
            with Intercept(with_wild_layers):
                scores, _ = self.scores(self.example)
            yield scores
        yield from (self.scores(factor * self.example)[0] for factor in (1e4, -1e4))

    def _try_shortcuts(self, expected: Tensor, freeze: bool) -> None:
        """Take the faster memory order and kernels, unless the network fails with them."""
        with suppress(RuntimeError), global_seed(1):
            self.takes_channels_last, self.is_frozen = True, freeze
            if freeze:
                self.net.requires_grad_(False).to(memory_format=torch.channels_last)
                self._pass_as_written(self.example)  # some networks insist on autograd
            x = self.example.clone().requires_grad_()
            logits = self._pass_as_written(x)
            with suppress(NotApplicable):
                derivative(logits, x)
            if difference(logits, expected) <= TOLERANCE:
                return
        self.takes_channels_last = self.is_frozen = False
        self.net = private_copy(self.net).to(memory_format=torch.contiguous_format)
        with trial_run(seed=1):
            if not torch.allclose(self(self.example), expected, equal_nan=True):
                raise XaikitError(
                    "The model gives random outputs even in eval mode. A call of F.dropout "
                    "without training=self.training is the usual cause."
                )

    def __getstate__(self) -> dict:
        """Graphs do not pickle, and can be made again."""
        return vars(self) | {"_graph": None, "fast_graph": None}


def sibling(model: WorkingCopy, net: nn.Module, **changes: Any) -> WorkingCopy:
    """Another network in this model's place."""
    return WorkingCopy(Model(net, **model.options() | changes), model.shape)


@contextmanager
def remembering_logits() -> Iterator[None]:
    """Within the block, a CPU computes any image's logits only once."""
    token = _KNOWN_LOGITS.set({})
    try:
        yield
    finally:
        _KNOWN_LOGITS.reset(token)


def select(table: Tensor, target: Tensor) -> Tensor:
    """Each row's entry for its target."""
    return table.gather(1, target.to(table.device).expand(len(table))[:, None])[:, 0]


def derivative(logit: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of each image's logit by its own part of `inputs`."""
    if logit.requires_grad:
        (gradient,) = torch.autograd.grad(logit.sum(), inputs, allow_unused=True)
        if gradient is not None:
            return gradient
    raise NotApplicable(
        "No gradient leads back from the logits. Does the model call detach or use no_grad? "
        "occlusion, rise, lime and kernel_shap need no gradient."
    )


def _has_nan(values: Any) -> bool:
    return isinstance(values, Tensor) and values.is_floating_point() and bool(values.isnan().any())


def _best_device(is_double: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and not is_double else "cpu"
