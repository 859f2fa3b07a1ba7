"""Having `torch.export` write down what a network does, and which of its modules does it."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.traceback import annotate, preserve_node_meta

from xaikit.graph.layers import BorderConv2d
from xaikit.graph.walk import tensors_in

BATCH = 43  # few layers have a multiple of it for a size, so the batch size can be recognised


def export(net: nn.Module, example: Tensor, pick: Callable, symbolic: bool) -> tuple[Any, Any]:
    """The exported program of `pick(net(x))`, and that result, which shows its structure.

    Each node's `meta["custom"]` names its module under "scope". After each call of a module
    stands an alias of its output, with the name under "output_of". `net` is left with hooks.
    The batch size is `BATCH` or, at twice the cost, a symbol.
    """
    for name, module in net.named_modules():
        forward = _plain_forward(module) or module.forward
        vars(module)["forward"] = partial(_within, name, forward)
        module.register_forward_hook(partial(_mark_output, name))
    results = []

    class Picked(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: Tensor) -> list[Tensor]:
            result = pick(self.net(x))
            results.append(dict(result) if isinstance(result, dict) else result)
            return tensors_in(results[0])

    inputs = (example.new_empty(BATCH, *example.shape[1:]),)
    any_batch = ({0: torch.export.Dim.AUTO},) if symbolic else None
    with _silence(), preserve_node_meta():
        program = torch.export.export(Picked(), inputs, dynamic_shapes=any_batch, strict=False)
    return program, results[0]


def _within(scope: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    with annotate({"scope": scope}):
        return forward(*args, **kwargs)


def _mark_output(name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
    if name and isinstance(output, Tensor):
        with annotate({"output_of": (name,)}):
            torch.ops.aten.alias(output)


def _plain_forward(module: Any) -> Callable | None:
    """Another forward pass, for the few modules whose own would hide what they are."""
    if isinstance(module, BorderConv2d):  # one node, which is given this very layer on import
        return partial(nn.Conv2d.forward, module)
    name, package = type(module).__name__, type(module).__module__
    if name in ("FrozenBatchNorm2d", "FrozenBatchNormAct2d"):  # spelled out as x * s + t
        statistics = (module.running_mean, module.running_var, module.weight, module.bias)
        activate = getattr(module, "act", lambda x: x)
        return lambda x: activate(F.batch_norm(x, *statistics, eps=module.eps))
    if name == "Normalize" and package.startswith("torchvision"):  # it branches on its std
        mean, std = (torch.as_tensor(v).view(-1, 1, 1) for v in (module.mean, module.std))
        return lambda x: (x - mean.to(x)) / std.to(x)
    return None


@contextmanager
def _silence() -> Iterator[None]:
    """Export warns, logs and prints whole graphs about matters that the kit reports itself."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
