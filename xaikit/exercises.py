"""Checking a student's function against a solution, without ever stopping the notebook."""

import copy
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib import import_module
from typing import Any, Literal

import numpy as np
import torch

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.randomness import global_seed


@dataclass(frozen=True)
class Exercise:
    solution: Callable
    cases: Sequence[tuple]
    slips: Mapping[str, Callable]


EXERCISES: dict[str, Exercise] = {}
_LOOKS = {
    "not attempted": ("○ Not attempted", "#777777"),
    "not yet": ("✗ Not yet", "#D55E00"),
    "correct": ("✓ Correct", "#009E73"),
}


@dataclass(frozen=True, repr=False)
class Feedback:
    status: Literal["not attempted", "not yet", "correct"]
    message: str
    details: str = ""

    def __repr__(self) -> str:
        return f"{_LOOKS[self.status][0]}. {self.message}\n{self.details}".strip()

    def _repr_html_(self) -> str:
        title, colour = _LOOKS[self.status]
        return (
            f'<div class="mathjax_ignore" style="border-left: 6px solid {colour}; '
            f'padding: 6px 12px; font-size: 1.1em"><b>{title}.</b> {escape(self.message)}'
            f"<pre>{escape(self.details)}</pre></div>"
        )


def exercise(cases: Sequence[tuple], slips: Mapping[str, Callable] | None = None) -> Callable:
    """Declare the decorated function the solution of the exercise with the same name.

    cases: the arguments to try, smallest first.
    slips: typical wrong functions, each under the hint for a student whose answers match it.
    """

    def declare(solution: Callable) -> Callable:
        EXERCISES[solution.__name__] = Exercise(solution, cases, slips or {})
        return solution

    return declare


def exercises() -> dict[str, Exercise]:
    """The course's exercises, and any declared since."""
    package = import_module("xaikit.notebooks.checks")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return EXERCISES


@standard_modes()
def check(function: Callable, name: str | None = None) -> Feedback:
    """Try a student's function on the exercise that has its name, or else `name`."""
    name = name or function.__name__
    if name not in exercises():
        raise XaikitError(unknown("exercise", name, EXERCISES))
    task = EXERCISES[name]
    answers = _answers(function, task.cases)
    if all(a is None or a is ... or isinstance(a, NotImplementedError) for a in answers):
        return Feedback("not attempted", f"Fill in {name} so that it returns a result.")

    expected = _answers(task.solution, task.cases)
    for case, answer, right in zip(task.cases, answers, expected, strict=True):
        if not _same(answer, right):
            given = task.solution.__code__.co_varnames
            lines = [*zip(given, case, strict=False), ("expected", right), ("yours", answer)]
            details = "\n".join(_line(label, value) for label, value in lines)
            return Feedback("not yet", _likely_slip(task, answers, answer), details)
    return Feedback("correct", f"{name} gives the right answer in all {len(task.cases)} cases.")


def _likely_slip(task: Exercise, answers: list, wrong: Any) -> str:
    if isinstance(wrong, Exception):
        return f"Your function raised {type(wrong).__name__} on this input."
    for hint, slip in task.slips.items():
        if all(map(_same, answers, _answers(slip, task.cases))):
            return hint
    return "This is the smallest input on which your answer differs."


def _answers(function: Callable, cases: Sequence[tuple]) -> list[Any]:
    answers = []
    for case in cases:
        try:
            with global_seed(0):
                answers.append(function(*copy.deepcopy(case)))
        except Exception as error:
            answers.append(error)
    return answers


def _same(answer: Any, right: Any) -> bool:
    if isinstance(right, tuple | list):
        answer = answer.tolist() if isinstance(answer, np.ndarray | torch.Tensor) else answer
        same_length = isinstance(answer, tuple | list) and len(answer) == len(right)
        return same_length and all(map(_same, answer, right))
    if isinstance(right, str):
        return isinstance(answer, str) and answer == right
    try:
        a, b = (torch.as_tensor(value).detach().double().squeeze() for value in (answer, right))
    except (TypeError, ValueError, RuntimeError):
        return False
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


def _line(label: str, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        text = np.array2string(value.detach().numpy(), precision=4, separator=", ", threshold=100)
    elif isinstance(value, list | tuple) and all(isinstance(x, float) for x in value):
        text = f"[{', '.join(f'{x:.5g}' for x in value)}]"
    elif hasattr(value, "__name__"):
        text = value.__doc__ or value.__name__
    else:
        text = f"{value:.5g}" if isinstance(value, float) else repr(value)
    return f"{label:>12} = " + text.replace("\n", "\n" + " " * 15)
