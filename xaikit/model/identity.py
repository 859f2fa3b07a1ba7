"""Telling whether a model or a function is still the same, also in another process."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, fx, nn

from xaikit.core.randomness import checksum, digest
from xaikit.graph.layers import SizeCheck

PLAIN = (str, bytes, int, float, complex, type(None), PurePath, np.generic, slice, range)
OWN_CODE = "the user's own code"  # in a description wherever that is met
STOCK = ("torch", "torchvision", "timm", "xaikit")  # whose layers read only their attributes
_INTERNALS = frozenset(vars(nn.Module()))
_WEIGHTS_AND_HOOKS = (
    *("_parameters", "_buffers", "_forward_pre_hooks", "_forward_hooks"),
    *("_backward_pre_hooks", "_backward_hooks"),
)


def identify(*things: Any) -> str:
    """A hash of the things' thorough description."""
    return xxhash.xxh3_64_hexdigest(ascii(describe(*things, thorough=True)).encode())


def describe(*things: Any, thorough: bool = False) -> list:
    """Plain values that change with the things' weights, attributes and code.

    To be `thorough` is to follow references further, and into any data that the code names. That
    may be a whole data set, which is too slow for every call.
    """
    parts: list = []
    tensors: list[Tensor] = []  # checked all at once, so that a GPU is waited for only once
    seen: dict[int, Any] = {}

    def visit(members: Iterable, depth: int) -> None:
        for thing in members:
            if isinstance(thing, PLAIN):
                parts.append(thing)
            elif isinstance(thing, Tensor) and thorough:
                parts.append((thing.shape, digest(thing)))
            elif isinstance(thing, Tensor):
                parts.append(thing.shape)
                tensors.append(thing)
            elif isinstance(thing, np.ndarray) and thing.dtype != object:
                parts.append((thing.shape, xxhash.xxh3_64_intdigest(thing.tobytes())))
            elif isinstance(thing, tuple):
                parts.append(len(thing))
                visit(thing, depth)
            elif id(thing) in seen:
                parts.append(("again", seen[id(thing)][0]))
            elif depth:
                seen[id(thing)] = len(seen), thing
                parts.append(type(thing).__name__)
                is_container = isinstance(thing, list | deque | Mapping)
                visit(_members(thing, thorough), depth if is_container else depth - 1)

    visit(things, depth=8 if thorough else 4)
    return parts if thorough else [*parts, checksum(*tensors)]


def _package(module: str | None) -> str:
    return str(module).split(".")[0]


def is_own(module: str | None) -> bool:
    """Is this module the user's own code, as opposed to an installed library?"""
    package = _package(module)
    if package in sys.stdlib_module_names or package in ("xaikit", "torch"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or not _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    """Whether the module or package lies where pip or conda keep their records."""
    place = Path(file).parent.parent if Path(file).stem == "__init__" else Path(file).parent
    return any(place.glob("*.dist-info"))


def _members(thing: Any, thorough: bool) -> Iterable:
    match thing:
        case list() | deque() | np.ndarray():
            return thing
        case Mapping():
            return thing.items()
        case set() | frozenset():
            return sorted(ascii(x) if isinstance(x, PLAIN) else type(x).__name__ for x in thing)
        case nn.Module():
            return map(_layer, thing.modules())
        case FunctionType() if is_own(thing.__module__):
            cells = (cell.cell_contents for cell in thing.__closure__ or () if cell != CellType())
            values = [value for value in cells if isinstance(value, (*PLAIN, Tensor, nn.Module))]
            code = _code(thing.__code__, thing.__globals__, thorough)
            return OWN_CODE, code, thing.__defaults__, thing.__kwdefaults__, values, vars(thing)
        case FunctionType():  # a run may outlive a library's version, and a working copy may not
            version = None if thorough else hash(thing.__code__)
            return thing.__qualname__, version, getattr(thing, "__wrapped__", None)
        case MethodType():
            return thing.__func__, thing.__self__
        case partial():
            return thing.func, thing.args, thing.keywords
        case type() if is_own(thing.__module__):
            body = {name: x for name, x in vars(thing).items() if callable(x) or name[:2] != "__"}
            return OWN_CODE, thing.__name__, thing.__bases__, sorted(body.items())
        case type() if issubclass(thing, nn.Module) and _package(thing.__module__) not in STOCK:
            return OWN_CODE, thing.__name__  # installed, but it may read anything
        case type() | ModuleType():
            return [thing.__name__]
        case staticmethod() | classmethod() | property():
            return [getattr(thing, "fget", None) or thing.__func__]  # type: ignore[union-attr]
        case fx.Graph():  # its module has its code
            return []
    try:
        recipe = thing.__reduce_ex__(4)  # what pickle would keep of it
    except Exception:
        recipe = ""
    if isinstance(recipe, str):
        return type(thing), recipe, getattr(thing, "__dict__", None)
    return type(thing), recipe[1:3]


def _layer(layer: nn.Module) -> tuple:
    """One module, apart from its submodules."""
    values = {} if isinstance(layer, SizeCheck) else vars(layer)
    names = [name for name in values if name not in _INTERNALS]
    children = [name for name, _ in layer._modules.items()]
    forward = None if isinstance(layer, torch.jit.ScriptModule) else type(layer).forward
    members = [type(layer), forward, str(children + names), *map(values.get, names)]
    for group in _WEIGHTS_AND_HOOKS:
        members += getattr(layer, group).values()
    return tuple(members)


def _code(code: CodeType, scope: dict[str, Any], thorough: bool) -> tuple:
    """The code's instructions and constants, and the global values that it names."""
    parts = [_code(x, scope, thorough) if isinstance(x, CodeType) else x for x in code.co_consts]
    values = [scope[name] for name in code.co_names if name in scope]
    modules = [x for x in values if isinstance(x, ModuleType) and is_own(x.__name__)]
    values += [vars(module).get(name) for module in modules for name in code.co_names]
    if not thorough:
        values = [x for x in values if isinstance(x, (*PLAIN, FunctionType))]
    return code.co_code, code.co_names, parts, values
