"""Explain image classifiers, and find out whether the explanations are any good."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Each name is imported on first use, so that `xaikit --help` need not wait for torch.
_NAMES = {
    "analysis.auditing": "audit",
    "analysis.curves": "plot_curves",
    "analysis.recommendation": "recommend",
    "axioms": "check_axioms",
    "core.errors": "NotApplicable XaikitError",
    "core.methods": "explainer metric",
    "evaluation.explanation": "Explanation explain layer_relevance predict",
    "evaluation.plan": "evaluate",
    "evaluation.registry": "configure",
    "evaluation.scoring": "score",
    "exercises": "check exercise",
    "model.canonization": "canonize",
    "model.wrapper": "Model wrap_model",
    "model.zoo": "load_model",
    "plots": "plot_scores show show_grids",
    "runs.run": "make_report",
    "runs.store": "load_scores",
    "samples.containers": "Box Samples",
    "samples.loading": "load_samples",
    "shapes": "make_shapes",
    "summary": "summarize",
    "widgets.compare": "compare",
    "widgets.explore": "explore",
    "widgets.live": "live",
    "widgets.workbench": "workbench",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = ("axioms", "explainers", "figures", "metrics", "plots", "toys")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"xaikit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'xaikit' has no attribute {name!r}")
    return getattr(import_module(f"xaikit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
