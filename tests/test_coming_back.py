"""A student's course over a term: finding it, renewing it, and reopening what was saved."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect

from tests.browser import TOKEN, chromium, jupyter_lab, run_notebook
from xaikit.core.errors import XaikitError
from xaikit.course import copies
from xaikit.course.copies import read, update_course
from xaikit.course.lab import find_course, split_arguments
from xaikit.course.outputs import VIEW
from xaikit.course.reopening import ADVICE, replace_ended_widgets


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Makes the package's one lesson say this."""
    lesson = tmp_path / "01.ipynb"
    monkeypatch.setattr(copies, "lessons", lambda: [lesson])

    def write(words):
        hidden = new_code_cell("plot()", metadata={"tags": ["hide-input"]})
        nbformat.write(new_notebook(cells=[new_markdown_cell(words), hidden]), lesson)

    write("First")
    return write


def change(path, action):
    action(notebook := read(path))
    nbformat.write(notebook, path)
    return path.read_bytes()


def run(notebook):
    notebook.cells[1].update(outputs=[new_output("stream", text="42")], execution_count=1)
    notebook.cells[1].metadata.update(jupyter={}, scrolled=True)
    notebook.cells.append(new_code_cell(""))
    notebook.metadata.language_info = {"name": "python", "version": "3.12"}


def test_a_lesson_is_copied_folded_and_then_renewed(tmp_path, release):
    course = tmp_path / "course"
    assert update_course(course) == ["Copied: 01."] and update_course(course) == []
    assert read(course / "01.ipynb").cells[1].metadata.jupyter == {"source_hidden": True}
    release("Second")
    assert update_course(course) == ["Brought up to date: 01."]
    assert read(course / "01.ipynb").cells[0].source == "Second"
    assert [path.name for path in course.iterdir()] == ["01.ipynb"]


def test_a_lesson_that_was_only_run_is_renewed_and_its_outputs_are_kept(tmp_path, release):
    update_course(course := tmp_path / "course")
    saved = change(course / "01.ipynb", run)
    assert update_course(course) == [] and (course / "01.ipynb").read_bytes() == saved
    release("Second")
    assert "earlier/" in update_course(course)[0]
    new = read(course / "01.ipynb")
    assert new.cells[0].source == "Second" and new.cells[1].outputs == []
    assert [path.read_bytes() for path in (course / "earlier").iterdir()] == [saved]


@pytest.mark.parametrize(
    "edit",
    [
        lambda notebook: notebook.cells[1].update(source="plot() "),
        lambda notebook: notebook.cells.append(new_markdown_cell("My note")),
        lambda notebook: notebook.cells.reverse(),
        lambda notebook: notebook.cells.pop(),
        lambda notebook: notebook.cells[1].metadata.update(tags=[]),
        lambda notebook: notebook.cells[0].metadata.update(slideshow={"slide_type": "skip"}),
    ],
)
def test_an_edited_lesson_is_never_touched_and_gets_the_new_one_beside_it(tmp_path, release, edit):
    update_course(course := tmp_path / "course")
    mine = change(course / "01.ipynb", edit)
    assert update_course(course) == [] and not (course / "newer").exists()
    for words in ("Second", "Third"):
        release(words)
        assert "newer/" in update_course(course)[0]
        assert read(course / "newer/01.ipynb").cells[0].source == words
    also_mine = change(course / "newer/01.ipynb", edit)
    release("Fourth")
    update_course(course)
    assert (course / "01.ipynb").read_bytes() == mine
    assert (course / "newer/01.ipynb").read_bytes() == also_mine


@pytest.mark.parametrize("content", [b"my notes", b"", b"[1]", b"{}", b"\xff\xfe"])
def test_a_file_that_is_no_notebook_is_left_alone(tmp_path, release, content):
    (course := tmp_path / "course").mkdir()
    (course / "01.ipynb").write_bytes(content)
    update_course(course)
    assert (course / "01.ipynb").read_bytes() == content


def test_the_originals_are_left_alone(tmp_path, release):
    before = (tmp_path / "01.ipynb").read_bytes()
    assert update_course(tmp_path) == [] and (tmp_path / "01.ipynb").read_bytes() == before


def test_the_first_releases_lessons_are_known_without_a_fingerprint(tmp_path):
    shutil.copy(Path(__file__).parent / "released/00_contents.ipynb", tmp_path)
    assert update_course(tmp_path)[0] == "Brought up to date: 00_contents."
    assert "11_transformers" in (tmp_path / "00_contents.ipynb").read_text("utf-8")


def test_the_course_is_found_from_inside_and_from_beside_it(tmp_path):
    def make(name, *files):
        (tmp_path / name / "photos").mkdir(parents=True)
        for file in ("00_contents.ipynb", *files):
            (tmp_path / name / file).touch()
        return tmp_path / name

    make("notebooks", "__init__.py")
    assert find_course(tmp_path) == tmp_path / "xaikit-course"
    course = make("mine")
    assert [find_course(x) for x in (tmp_path, course, course / "photos")] == [course] * 3
    make("theirs")
    with pytest.raises(XaikitError, match="several courses here: mine, theirs"):
        find_course(tmp_path)
    assert make("xaikit-course") == find_course(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "DIR --port 9000",
        "--port 9000 DIR",
        "--port=9000 DIR --no-browser",
        "--no-browser DIR --ip 127.0.0.1",
        "--ServerApp.port 9000 --core-mode -y DIR",
    ],
)
def test_the_folder_may_stand_anywhere(line):
    options = line.replace("DIR", "").split()
    assert split_arguments(line.split()) == (Path("DIR"), options)
    assert split_arguments(options) == (None, options)


@pytest.mark.parametrize("arguments", [["a", "b"], [__file__], ["--notebook-dir=a"]])
def test_anything_but_one_folder_is_refused(arguments):
    with pytest.raises(XaikitError, match="Give (one|the) folder"):
        split_arguments(arguments)


def test_ended_widgets_leave_their_pictures_and_one_line():
    def widget(key, text, **data):
        data |= {VIEW: {"model_id": key}, "text/plain": text}
        return new_code_cell(outputs=[new_output("display_data", data)])

    cells = [
        widget("a", "<live>", **{"image/png": "AAAA"}),
        widget("b", " 50%|#####     | 1/2 [00:01<00:01]"),
        widget("c", "IntSlider(value=0)"),
        new_code_cell(metadata={"tags": ["exercise"]}, outputs=[new_output("stream", text="Yes")]),
    ]
    notebook = new_notebook(cells=cells)
    replace_ended_widgets(notebook, running=["a", "b", "c"])
    assert [len(cell.outputs) for cell in cells] == [1, 1, 1, 1]
    for _ in range(2):
        replace_ended_widgets(notebook)
        texts = [[x.get("text") or x.data["text/plain"] for x in cell.outputs] for cell in cells]
        assert texts == [["<live>", ADVICE], [], [ADVICE], ["Yes", ADVICE]]
    assert set(cells[0].outputs[0].data) == {"image/png", "text/plain"}


LESSON = """
import xaikit as xk
from PIL import Image
from tqdm.auto import tqdm

list(tqdm(range(3), leave=False))
xk.live(lambda level=3: (Image.new("RGB", (300, 60)), {"twice": 2 * level}), level=(0, 9, 1))
"""


@pytest.mark.slow
def test_widgets_outlive_a_reload_and_then_become_pictures(tmp_path):
    nbformat.write(new_notebook(cells=[new_code_cell(LESSON)]), path := tmp_path / "mine.ipynb")
    change(path, lambda x: x.metadata.update(kernelspec={"name": "python3", "display_name": ""}))
    with jupyter_lab(tmp_path) as address, chromium() as page:
        run_notebook(page, address, "mine")
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        saved = path.read_bytes()
        page.reload()
        expect(page.locator(".xk .noUi-base")).to_be_visible(timeout=60_000)
        expect(page.get_by_text(ADVICE)).to_have_count(0)

        page.goto("about:blank")
        for session in page.request.get(f"{address}/api/sessions?token={TOKEN}").json():
            page.request.delete(f"{address}/api/sessions/{session['id']}?token={TOKEN}")
        page.goto(f"{address}/lab/tree/mine.ipynb?token={TOKEN}")
        expect(page.get_by_text(ADVICE)).to_be_visible(timeout=60_000)
        expect(page.get_by_alt_text("Still picture of a widget")).to_be_visible()
        expect(page.locator(".jp-OutputArea-output")).to_have_count(2)
        assert path.read_bytes() == saved and saved.count(VIEW.encode()) == 2
