"""Running a network without touching what is the user's: their weights and torch's modes."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xaikit.core.precision import full_precision
from xaikit.core.randomness import global_seed

_TURN = threading.RLock()


class Intercept(TorchFunctionMode):
    """Within this context, `handler(function, *args, **kwargs)` makes each call of torch's."""

    def __init__(self, handler: Callable) -> None:
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, *args, **(kwargs or {}))


def private_copy(net: nn.Module, shared: Iterable[nn.Parameter] = ()) -> nn.Module:
    """A deep copy in eval mode, with no tensor or gradient of the original but those `shared`."""
    memo: dict[int, Any] = {id(weight): weight for weight in shared}
    for weight in net.parameters():
        if id(weight) not in memo:
            memo[id(weight)] = nn.Parameter(weight.detach().clone(), weight.is_floating_point())
    with Intercept(_copy_detached), torch.no_grad():
        duplicate = copy.deepcopy(net, memo)
        for module in duplicate.modules():
            for name, value in vars(module).items():
                if isinstance(value, FunctionType) and value.__closure__:
                    vars(module)[name] = _rebound(value, memo)
    return duplicate.eval()


def _rebound(function: FunctionType, memo: dict) -> Callable:
    """`deepcopy` shares functions, so `lambda x: self.norm(x)` would run the original's layers."""
    cells = tuple(
        CellType(copy.deepcopy(cell.cell_contents, memo).eval())
        if isinstance(cell.cell_contents, nn.Module)
        else cell
        for cell in function.__closure__ or ()
    )
    if cells == function.__closure__:
        return function
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(new, function)


def _copy_detached(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Lets `deepcopy` copy the activations that a network has kept, which torch refuses to do."""
    if function is Tensor.__deepcopy__:
        return args[0].detach().clone()
    return function(*args, **kwargs)


@contextmanager
def trial_run(note: Callable = lambda tensor: None, seed: int = 0) -> Iterator[None]:
    """For running a network just to look at it. Autograd is on, since some networks insist, but
    what it would keep for a backward pass is only shown to `note`."""
    forget = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
    with global_seed(seed), torch.enable_grad(), forget:
        yield


@contextmanager
def standard_modes() -> Iterator[None]:
    """Autograd on and float32 in full, whichever modes the caller has set.

    Threads take turns, since working copies, random generators and these switches are shared.
    """
    with (
        _TURN,
        torch.inference_mode(False),
        torch.enable_grad(),
        full_precision(),
        ExitStack() as off,
    ):
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            off.enter_context(torch.autocast(device, enabled=False))
        yield
