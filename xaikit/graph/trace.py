"""One forward pass, written down: what each tensor is made from, and where its elements lie."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from xaikit.core.isolation import trial_run
from xaikit.graph.grids import Grid, read_grid
from xaikit.graph.hidden import intercept_all
from xaikit.graph.operations import function_name
from xaikit.graph.places import Call, follow, of_pixels, place_kind
from xaikit.graph.walk import tensors_in

LayerCall = tuple[str, int]  # a module or a step by its name, and which of its calls is meant


@dataclass(eq=False, repr=False)
class Step:
    """A tensor that depends on the images."""

    name: str  # "@relu" for the first result of that function, then "@relu_1" and so on
    function: str
    kind: str  # as `place_kind` gives it
    shape: torch.Size
    places: Tensor | None = None
    sources: list["Step"] = field(default_factory=list)
    within: tuple["ModuleCall", ...] = ()  # the innermost comes last
    in_head: bool = False  # it is, or follows, a dense layer that is written as a convolution
    output_of: list[str] = field(default_factory=list)  # the innermost module comes first

    def __post_init__(self) -> None:
        has_weights = self.kind == "product" or "conv" in self.function
        self.is_learned: bool = has_weights or any(source.is_learned for source in self.sources)
        # An adaptive pool gave these cells, and no layer with weights has read them since.
        follows_pool = {s.is_pooled for s in self.sources if s.places is not None} == {True}
        is_layer = has_weights or self.kind == "attention"
        self.is_pooled: bool = "adaptive" in self.function or follows_pool and not is_layer

    @cached_property
    def grid(self) -> Grid | None:
        return read_grid(self.places, self.shape)


@dataclass(eq=False)
class ModuleCall:
    input: Step | None


class Trace:
    """The steps from the images to the logits, and the output of each call of each layer."""

    def __init__(self, forward: Callable, net: nn.Module, images: Tensor) -> None:
        self.count = len(images)
        pixels = of_pixels(len(images), *images.shape[2:])
        self.steps = [Step("", "", "input", images.shape, pixels)]
        self.calls: dict[str, list[Step]] = defaultdict(list)
        self._by_tensor = WeakTensorKeyDictionary({images: self.steps[0]})
        self._open: list[ModuleCall] = []
        self._names = Counter[str]()
        with ExitStack() as hooks, trial_run():
            for name, module in layers_of(net).items():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            with intercept_all(self._record):
                logits = forward(images)
        self.logits = self._find(logits)

    def _record(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        name = function_name(function)
        kind, inputs = place_kind(name), tensors_in((args, kwargs))
        if kind == "constant":
            inputs = []
        elif kind == "copy" or name.endswith("_as"):
            inputs = inputs[:1]  # the rest only give a type or size
        found = {id(x): step for x in inputs if (step := self._find(x))}
        result = function(*args, **kwargs)
        results = _results(function, args, result)
        names = [_next_name(self._names, name) for _ in results]
        is_new = _is_in_place(function, kwargs) or name == "script" or id(result) not in found
        if name == "custom_function" and found:  # it ends like a module within all the others
            self.calls[names[0]].append(found[id(result)])
            found[id(result)].output_of.insert(0, names[0])
        elif found and results and is_new:
            sources, within = list(dict.fromkeys(found.values())), tuple(self._open)
            branch = self._residual_branch(sources) if kind == "other" else None
            known = {key: None if s is branch else s.places for key, s in found.items()}
            call = Call(function, args, kwargs, known)
            placed = [source for source in sources if source.places is not None]
            in_head = _is_dense(call, results[0]) or {s.in_head for s in placed} == {True}
            for y, label, places in zip(results, names, follow(call, kind, results), strict=True):
                step = Step(label, name, kind, y.shape, places, sources, within, in_head)
                self.steps.append(step)
                self.calls[label].append(step)
                self._by_tensor[y] = step
        return result

    def _residual_branch(self, sources: list[Step]) -> Step | None:
        """f(x) in x + f(x). Whatever it does, the sum lies where x does."""
        if len(sources) != 2 or sources[0].shape != sources[1].shape:
            return None
        branch, ancestors = None, set[Step]()
        for step in reversed(self.steps):
            if step in sources and branch:
                return branch if step in ancestors and step.places is not None else None
            if step in sources or step in ancestors:
                branch = branch or step
                ancestors.update(step.sources)
        return None

    def _enter(self, module: nn.Module, inputs: tuple) -> None:
        self._open.append(ModuleCall(next(map(self._find, tensors_in(inputs)), None)))

    def _leave(self, name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
        self._open.pop()
        y = only_tensor(output)
        step = None if y is None else self._find(y)
        step = step or Step(name, "", "constant", getattr(y, "shape", torch.Size()))
        step.output_of.append(name)
        self.calls[name].append(step)

    def _find(self, x: Tensor) -> Step | None:
        """The step that last wrote to this tensor, or to the one that it is an alias of."""
        if x not in self._by_tensor and x._base is not None and x.is_set_to(x._base):
            x = x._base
        return self._by_tensor.get(x)


def layers_of(net: nn.Module) -> dict[str, nn.Module]:
    """The modules that can be hooked, by name."""
    modules = list(net.named_modules())[1:]
    return {name: m for name, m in modules if not isinstance(m, torch.jit.ScriptModule)}


def only_tensor(output: Any) -> Tensor | None:
    """A module's output, which may be the one tensor of a tuple, as in (features, None)."""
    parts = output if type(output) in (tuple, list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    return tensors[0] if len(tensors) == 1 else None


@contextmanager
def hooked(
    net: nn.Module, wanted: Collection[LayerCall], hook: Callable[[LayerCall, Tensor], Tensor]
) -> Iterator[Counter[str]]:
    """Within the block, the hook's result replaces the output of these calls of modules or steps.
    Yields how often each was called."""
    names = {name for name, _ in wanted}
    calls, functions = Counter[str](), Counter[str]()

    def replaced(name: str, output: Any, y: Tensor | None, in_place: bool = False) -> Any:
        call = name, calls[name]
        calls[name] += 1
        if y is None or call not in wanted:
            return output
        if in_place:  # the model may go on with the argument, rather than with the result
            y.copy_(hook(call, y.clone()))
            return output
        new = hook(call, y)
        return new if output is y else type(output)([new if x is y else x for x in output])

    def after_module(name: str, module: nn.Module, inputs: tuple, output: Any) -> Any:
        return replaced(name, output, only_tensor(output))

    def after_function(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        for y in _results(function, args, result):
            name = _next_name(functions, function_name(function))
            result = replaced(name, result, y, _is_in_place(function, kwargs))
        return result

    modules = {name for name in names if not name.startswith("@")}
    with ExitStack() as hooks:
        for name in modules:
            module = net.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(after_module, name)))
        if modules != names:
            hooks.enter_context(intercept_all(after_function))
        yield calls


def _is_dense(call: Call, result: Tensor) -> bool:
    """Whether each cell of an unpadded convolution reads most of its input, as in VGG's head."""
    x, weight = call.argument(0, "input"), call.argument(1, "weight")
    if call.name != "conv2d" or not isinstance(weight, Tensor):
        return False
    sides = zip(x.shape[-2:], weight.shape[-2:], result.shape[-2:], strict=True)
    return all(after == before - kernel + 1 < before / 2 for before, kernel, after in sides)


def _is_in_place(function: Callable, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    by_name = re.fullmatch(r"[^_].*_|__(setitem|iadd|isub|imul|idiv|itruediv)__", name)
    return bool(by_name or kwargs.get("inplace") or "out" in kwargs)


def _results(function: Callable, args: tuple, result: Any) -> list[Tensor]:
    result = args[0] if function_name(function) == "setitem" else result
    parts = result if isinstance(result, tuple | list) else [result]
    return [part for part in parts if isinstance(part, Tensor)]


def _next_name(counts: Counter[str], function: str) -> str:
    counts[function] += 1
    return f"@{function}_{counts[function] - 1}".removesuffix("_0")
