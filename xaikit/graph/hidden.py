"""Calls that torch does not show to an `Intercept`: TorchScript and custom autograd functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from xaikit.core.isolation import Intercept
from xaikit.graph.walk import tensors_in


@contextmanager
def intercept_all(handler: Callable) -> Iterator[None]:
    """As `Intercept`. The handler also makes each call of TorchScript, as a function "script",
    and gets the result of each `autograd.Function`, as the argument of `custom_function`."""
    function, method = torch.ScriptFunction, torch.ScriptMethod
    with (
        patch.object(function, "__call__", _as_script(function.__call__)),
        patch.object(method, "__call__", _as_script(method.__call__)),
        Intercept(_with_custom_functions(handler)),
    ):
        yield


def _as_script(call: Callable) -> Callable:
    @wrap_torch_function(lambda *args, **kwargs: tensors_in((args, kwargs)))
    def script(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return script


def custom_function(result: Tensor) -> Tensor:
    return result


def _with_custom_functions(handler: Callable) -> Callable:
    """A result is known by its first use outside. From then on, the handler's stands in for it."""
    inner_results, stand_ins = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()

    def handle(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if not torch._C._is_fwd_grad_enabled():  # as within `Function.forward`, but not `no_grad`
            result = handler(function, *args, **kwargs)
            inner_results.update((y, True) for y in tensors_in(result))
            return result
        for x in tensors_in((args, kwargs)) if inner_results else []:
            if inner_results.pop(x, False) and (new := handler(custom_function, x)) is not x:
                stand_ins[x] = new
        if stand_ins:
            args, kwargs = tree_map_only(Tensor, lambda x: stand_ins.get(x, x), (args, kwargs))
        return handler(function, *args, **kwargs)

    return handle
