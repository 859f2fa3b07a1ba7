"""Turning what a user calls an explainer or a metric into a `Method`."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from xaikit import explainers, metrics
from xaikit.core.errors import XaikitError, unknown
from xaikit.core.methods import Method
from xaikit.core.randomness import digest
from xaikit.evaluation.adapters import from_captum, from_heatmaps


def _register(package: ModuleType) -> dict[str, Method]:
    """The methods that the package lists. The contract tests earn them their trust."""
    functions = [f for f in vars(package).values() if hasattr(f, "declaration")]
    for function in functions:
        function.declaration = replace(function.declaration, trusted=True)
    return {function.__name__: function.declaration for function in functions}


EXPLAINERS, METRICS = _register(explainers), _register(metrics)
CONTROLS = [name for name, method in EXPLAINERS.items() if method.is_control]
_REGISTRIES = {"explainer": EXPLAINERS, "metric": METRICS, "method": EXPLAINERS | METRICS}


def configure(method: Any, name: str | None = None, **settings: Any) -> Method:
    """An explainer or metric with settings of its own: `configure("iou", threshold=0.3)`.

    The string "iou(threshold=0.3)" means the same, and is its name in results.
    """
    found = resolve(method, "method", settings=settings)
    listed = ", ".join(f"{key}={_brief(value)}" for key, value in settings.items())
    return replace(found, name=name or (f"{found.name}({listed})" if listed else found.name))


def _brief(value: Any) -> str:
    return f"<tensor {digest(value) % 16**6:06x}>" if isinstance(value, Tensor) else repr(value)


def resolve(
    spec: Any, kind: str, names: list[str] | None = None, settings: dict[str, Any] | None = None
) -> Method:
    """The explainer or metric that `spec` stands for. Stored heatmaps need the images' names."""
    settings = settings or {}
    if isinstance(spec, str):
        return _parse(spec, kind).using(**settings)
    if isinstance(spec, list | tuple) and all(isinstance(part, str) for part in spec):
        raise XaikitError(f"Give one {kind} here. To compare several, use evaluate or compare.")
    if isinstance(spec, Method):
        if spec.kind and kind not in (spec.kind, "method"):
            raise XaikitError(f"{spec.name} is no {kind}.")
        return spec.using(**settings)
    if kind == "explainer" and isinstance(spec, Tensor | np.ndarray | Path | list):
        return from_heatmaps(spec, names or []).using(**settings)
    if hasattr(spec, "attribute"):
        return from_captum(spec, settings)
    if not callable(spec):
        raise XaikitError(f"Each {kind} is a name or a function; got {spec!r}.")
    name = getattr(spec, "__name__", type(spec).__name__).strip("<>")
    return getattr(spec, "declaration", Method(spec, name, name)).using(**settings)


def resolve_all(specs: Any, kind: str, names: list[str] | None = None) -> list[Method]:
    """Methods with distinct names, from one, a list, or a dict that names them."""
    if isinstance(specs, Mapping):
        found = [(str(name), resolve(spec, kind, names)) for name, spec in specs.items()]
        return [replace(method, name=name, label=name) for name, method in found]
    if not isinstance(specs, list | tuple):
        return [resolve(specs, kind, names)]
    methods: dict[str, Method] = {}
    for method in (found for spec in specs for found in resolve_all(spec, kind, names)):
        if _identity(methods.setdefault(method.name, method)) != _identity(method):
            raise XaikitError(f"Two {kind}s are called {method.name!r}. Name them in a dict.")
    return list(methods.values())


def _identity(method: Method) -> tuple:
    settings = {name: _brief(value) for name, value in method.settings.items()}
    return id(method.function), id(method.heatmaps), settings


def _parse(text: str, kind: str) -> Method:
    name, bracket, rest = text.strip().partition("(")
    if name not in _REGISTRIES[kind]:
        raise XaikitError(unknown(kind, name, _REGISTRIES[kind]))
    method = _REGISTRIES[kind][name]
    if not bracket:
        return method
    try:
        call: Any = ast.parse(f"f({rest}", mode="eval").body
        if call.args:
            raise ValueError
        settings = {
            k.arg: k.value.id if isinstance(k.value, ast.Name) else ast.literal_eval(k.value)
            for k in call.keywords
        }
    except (SyntaxError, ValueError, AttributeError):
        raise XaikitError(f"Cannot read {text!r}. Write it like iou(threshold=0.3).") from None
    return replace(method.using(**settings), name=text.strip())
