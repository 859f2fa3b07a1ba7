import sys

import pytest
import torch

import xaikit as xk
from xaikit import exercises


@xk.exercise(cases=[(torch.ones(1),), (torch.tensor([1.0, 3.0]),)], slips={"Divide.": torch.sum})
def example_mean(values):
    return values.mean()


def test_feedback():
    def verdict(function):
        return xk.check(function, "example_mean")

    def stub(values):
        raise NotImplementedError

    assert verdict(stub).status == verdict(lambda values: None).status == "not attempted"
    assert verdict(lambda values: sum(values.tolist()) / len(values)).status == "correct"
    slip = verdict(lambda values: values.sum())
    assert (slip.status, slip.message) == ("not yet", "Divide.")
    assert "values = [1., 3.]" in slip.details and "yours = 4." in slip.details
    assert "IndexError" in verdict(lambda values: values[1]).message
    assert "&lt;b&gt;" in verdict(lambda values: "<b>")._repr_html_()
    assert verdict(lambda values: values).status == "not yet"


def test_an_answer_cannot_spoil_the_cases():
    assert xk.check(lambda values: values.zero_().mean(), "example_mean").status == "not yet"
    assert xk.check(lambda values: values.mean(), "example_mean").status == "correct"


def test_an_answer_gets_contiguous_tensors_that_share_no_memory():
    square = torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    @xk.exercise(cases=[(square, square.T), (square, square)])
    def example_gap(a, b):
        return 2 * a - b

    def in_place(a, b):
        return a.view(-1).mul_(2).sub_(b.view(-1)).view(2, 2)

    assert xk.check(in_place, "example_gap").status == "correct"
    assert square.tolist() == [[1, 2], [3, 4]]


def test_drawn_cases_repeat_and_leave_the_generators_alone():
    def declare():
        @xk.exercise(cases=[(torch.ones(1),)], draw=lambda n: (torch.randn(n),))
        def example_double(values):
            return 2 * values

        return xk.check(lambda values: 2 * values.abs(), "example_double")

    state = torch.get_rng_state()
    first = declare()
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert first == declare() and "signs are lost" in first.message


@pytest.mark.parametrize(
    "answer, message",
    [
        (lambda values: -values.mean(), "wrong way round"),
        (lambda values: values.repeat(2), "another shape"),
        (lambda values: values.mean() if len(values) == 1 else None, "returned nothing"),
        (lambda values: str(values.mean().item()), "differs"),
        (lambda values: values.mean, "differs"),
        (lambda values: values.mean() * torch.nan, "differs"),
        (lambda values: [values, [None]], "differs"),
        (lambda values: 10**400, "differs"),
    ],
)
def test_odd_answers_are_refused_with_a_reason(answer, message):
    feedback = xk.check(answer, "example_mean")
    assert feedback.status == "not yet" and message in feedback.message


def test_a_lecturers_exercise_replaces_the_courses_of_that_name(monkeypatch):
    assert "dice" in exercises.exercises()
    monkeypatch.setattr(exercises, "EXERCISES", {})  # as in a new kernel
    for name in [name for name in sys.modules if name.startswith("xaikit.notebooks.checks.")]:
        monkeypatch.delitem(sys.modules, name)

    @xk.exercise(cases=[(2,)])
    def dice(x):
        return x + 1

    assert xk.check(lambda x: 3, "dice").status == "correct"


def test_a_decorated_solution_names_its_arguments():
    @xk.exercise(cases=[(2,)])
    @torch.no_grad()
    def example_next(count):
        return count + 1

    assert "count = 2" in xk.check(lambda count: 0, "example_next").details


@pytest.mark.parametrize("solution", [lambda x: {"a": x}, lambda x: x / 0])
def test_a_solution_that_nothing_could_match_is_not_the_students_fault(solution, monkeypatch):
    monkeypatch.setitem(exercises.exercises(), "odd", exercises.Exercise(solution, [(1,)], {}))
    with pytest.raises(xk.XaikitError, match="The solution of odd"):
        xk.check(solution, "odd")


def test_check_needs_a_function_and_an_exercise_needs_cases():
    with pytest.raises(xk.XaikitError, match="function itself"):
        xk.check(torch.ones(1))
    with pytest.raises(xk.XaikitError, match="needs `cases`"):
        xk.exercise(cases=[])(example_mean)
