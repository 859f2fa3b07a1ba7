"""Checking a student's function against a solution, without ever stopping the notebook."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from importlib import import_module
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.randomness import global_seed


@dataclass(frozen=True)
class Exercise:
    solution: Callable
    cases: Sequence[tuple]
    slips: Mapping[str, Callable]

    @cached_property
    def expected(self) -> list[Any]:
        return _answers(self.solution, self.cases)

    @global_seed(0)
    def accepts(self, function: Callable) -> bool:
        pairs = zip(self.cases, self.expected, strict=True)
        return all(_same(_answer(function, case), right) for case, right in pairs)


EXERCISES: dict[str, Exercise] = {}
SIZES = sorted([2, 3, 4, 5, 6] * 8)
COMMON_SLIPS: dict[str, Callable] = {
    "The sign is the wrong way round.": torch.neg,
    "The magnitudes are right, but the signs are lost.": torch.abs,
    "Negative values count too. Yours are set to 0.": torch.relu,
}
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


def exercise(
    cases: Sequence[tuple],
    slips: Mapping[str, Callable] | None = None,
    draw: Callable[[int], tuple] | None = None,
) -> Callable:
    """Declare the decorated function the solution of the exercise with the same name.

    cases: the arguments to try, smallest first.
    slips: typical wrong functions, each under the hint for a student whose answers match it.
    draw: makes the arguments of one more case at random, given a size from 2 to 6. It is called
        40 times, with the generators of torch, NumPy and Python seeded.
    """

    def declare(solution: Callable) -> Callable:
        with global_seed(0):
            drawn = [draw(size) for size in SIZES] if draw else []
        if not (cases or drawn):
            raise XaikitError(f"The exercise {solution.__name__} needs `cases` or `draw`.")
        EXERCISES[solution.__name__] = Exercise(solution, [*cases, *drawn], slips or {})
        return solution

    return declare


def exercises() -> dict[str, Exercise]:
    """The course's exercises and the user's, which replace any of the same name."""
    declared = dict(EXERCISES)
    package = import_module("xaikit.notebooks.checks")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    EXERCISES.update(declared)
    return EXERCISES


@standard_modes()
def check(function: Callable, name: str | None = None) -> Feedback:
    """Try a student's function on the exercise that has its name, or else `name`."""
    if not callable(function):
        raise XaikitError("check takes the function itself, as in xk.check(dice), not its result.")
    name = name or getattr(function, "__name__", type(function).__name__)
    if name not in exercises():
        raise XaikitError(unknown("exercise", name, EXERCISES))
    task = EXERCISES[name]
    if task.accepts(function):
        return Feedback("correct", f"{name} gives the right answer in all {len(task.cases)} cases.")

    answers = _answers(function, task.cases)
    if all(a is None or a is ... or isinstance(a, NotImplementedError) for a in answers):
        return Feedback("not attempted", f"Fill in {name} so that it returns a result.")
    for case, answer, right in zip(task.cases, answers, task.expected, strict=True):
        if not _same(right, right):  # no answer could pass
            raise XaikitError(
                f"The solution of {name} must return numbers, text, or a list or tuple of those. "
                f"In one case it gives {right!r}."
            )
        if not _same(answer, right):
            given = inspect.signature(task.solution).parameters
            lines = [*zip(given, case, strict=False), ("expected", right), ("yours", answer)]
            details = "\n".join(_line(label, value) for label, value in lines)
            return Feedback("not yet", _hint(task, answers, answer, right), details)
    return Feedback("not yet", "Your answers change from call to call.")


def _hint(task: Exercise, answers: list, wrong: Any, right: Any) -> str:
    """That of the slip which gives the student's answer in every case, if there is one."""
    if isinstance(wrong, Exception):
        return f"Your function raised {type(wrong).__name__} on this input."
    if wrong is None:
        return "Your function returned nothing on this input."
    for hint, slip in task.slips.items():
        if all(map(_same_or_both_fail, answers, _answers(slip, task.cases))):
            return hint
    rights = [_numbers(value) for value in task.expected]
    for hint, change in COMMON_SLIPS.items():
        if all(map(_same, answers, [None if x is None else change(x) for x in rights])):
            return hint
    yours, wanted = _numbers(wrong), _numbers(right)
    if yours is not None and wanted is not None and yours.shape != wanted.shape:
        return "Your answer has another shape than the one expected."
    return "This is the smallest input on which your answer differs."


@global_seed(0)
def _answers(function: Callable, cases: Sequence[tuple]) -> list[Any]:
    return [_answer(function, case) for case in cases]


def _answer(function: Callable, case: tuple) -> Any:
    try:
        return function(*map(_fresh, case))
    except Exception as error:
        return error


def _fresh(value: Any) -> Any:
    """A copy to hand over. A tensor is contiguous and shares no memory, so `.view` works on it."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return copy.deepcopy(value)
    plain = value.detach().clone(memory_format=torch.contiguous_format)
    return plain.requires_grad_(value.requires_grad)


def _same(answer: Any, right: Any) -> bool:
    if isinstance(right, tuple | list):
        answer = _as_lists(answer)
        same_length = isinstance(answer, list) and len(answer) == len(right)
        return same_length and all(map(_same, answer, right))
    if isinstance(right, str):
        return isinstance(answer, str) and answer == right
    a, b = _numbers(answer), _numbers(right)
    if a is None or b is None or a.shape != b.shape:
        return False
    return torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


def _same_or_both_fail(answer: Any, slip: Any) -> bool:
    return isinstance(answer, Exception) if isinstance(slip, Exception) else _same(answer, slip)


def _numbers(value: Any) -> Tensor | None:
    """The numbers in a float, tensor, array or list of these. None if it is anything else."""
    try:
        return torch.tensor(_as_lists(value), dtype=torch.float64).squeeze()
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _as_lists(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_as_lists(part) for part in value]
    return value.tolist() if isinstance(value, Tensor | np.ndarray | pd.Series) else value


def _line(label: str, value: Any) -> str:
    return f"{label:>12} = " + _text(value).replace("\n", "\n" + " " * 15)


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        return np.array2string(np.array(value.tolist()), precision=4, separator=", ", threshold=100)
    if isinstance(value, list | tuple):
        parts = [_text(part) for part in value]
        inside = (",\n" if any("\n" in part for part in parts) else ", ").join(parts)
        start, end = "[]" if isinstance(value, list) else "()"
        return start + inside.replace("\n", "\n ") + end
    if inspect.isfunction(value):
        return value.__doc__ or value.__name__
    return f"{value:.5g}" if isinstance(value, float) else repr(value)
