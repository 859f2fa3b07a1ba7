import os
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from tests.slides import MEASURE, assert_slides_fit, visit, write_deck
from xaikit.cli import main as cli
from xaikit.core.errors import XaikitError
from xaikit.course import export
from xaikit.course.copies import lessons, read
from xaikit.course.export import export_site
from xaikit.course.markup import markdown, mathml
from xaikit.course.pages import typeset
from xaikit.course.stubs import restore_stubs


def text(source, slide="-", tags=(), make=new_markdown_cell):
    return make(source, metadata={"slideshow": {"slide_type": slide}, "tags": list(tags)})


def code(source, slide="-", tags=()):
    return text(source, slide, tags, new_code_cell)


def save(path, *cells):
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


def parse(html):
    return BeautifulSoup(html if isinstance(html, str) else html.read_text("utf-8"), "html.parser")


def paragraphs(count):
    return "\n\n".join(f"Line {n}" for n in range(count))


WIDGETS = """
import ipywidgets as widgets
from PIL import Image
from tqdm.notebook import tqdm
import xaikit as xk

def draw(level=3, colour="red"):
    return Image.new("RGB", (300, 60), colour), {"twice": 2 * level}

list(tqdm(range(3)))
widgets.VBox([xk.live(draw, level=(0, 9, 1)), xk.live(draw, colour=["blue", "red"])])
"""
TABS = """
second = widgets.VBox([widgets.IntText(2), widgets.Label("Drag").add_class("xk-not-exported")])
tabs = widgets.Tab([widgets.IntText(1), second], selected_index=1)
tabs.set_title(1, "Second")
tabs
"""


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """A lecturer's own folder, exported without solutions."""
    folder = tmp_path_factory.mktemp("course")
    Image.new("RGB", (8, 8)).save(folder / "my photo.png")
    (folder / "number.txt").write_text("21")
    save(folder / "00_contents.ipynb", text("# Ours\n\n[Go](week%201.ipynb#Part-two)"))
    save(
        folder / "week 1.ipynb",
        text("# A <b>first</b> week\n\n[Up](00_contents.ipynb) [Gone](other.ipynb)", "slide"),
        text("![Mine](my%20photo.png) ![Far](https://example.invalid/far.png)"),
        code("print(2 * int(open('number.txt').read()), '<i>'); open('runs', 'a').write('x');"),
        code("import sys; print('War' + 'ning', file=sys.stderr)"),
        text("Secret prose", "slide", ["solution"]),
        code("answer = 7; print('Secret output')", tags=["solution"]),
        text("## Part two"),
        code("answer * 111"),
        code(WIDGETS, "slide", ["hide-input"]),
        code("widgets.interact(lambda n=4: print('square', n * n));", "slide"),
        code(TABS, "skip"),
    )
    export_site(folder / "site", [folder], solutions=False)
    return folder


def test_each_notebook_runs_once_in_its_own_folder_and_is_left_as_it_was(course):
    assert (course / "runs").read_text() == "x"
    assert not any(cell.get("outputs") for cell in read(course / "week 1.ipynb").cells)
    names = sorted(path.name for path in (course / "site").iterdir())
    assert names == ["index.html", "week 1.frames.js", "week 1.html", "week 1.slides.html"]
    printed = [pre.text for pre in parse(course / "site/week 1.html").select(".output pre")]
    assert printed == ["42 <i>", "777", "square 16"]


def test_solutions_are_nowhere_but_their_slide_still_begins(course):
    assert not any("Secret" in path.read_text("utf-8") for path in (course / "site").iterdir())
    assert parse(course / "site/week 1.slides.html").select(".slide")[1].h2.text == "Part two"


def test_widgets_leave_their_pictures_numbers_and_settings(course):
    both, interactive = parse(course / "site/week 1.slides.html").select(".still")
    assert len(both.select("img[src^='data:image/jpeg']")) == 2
    assert list(both.stripped_strings) == [
        "level",
        "3",
        "twice",
        "6",
        "colour",
        "red",
        "twice",
        "6",
    ]
    assert list(interactive.stripped_strings) == ["n", "4", "square 16"]


def test_tabs_show_the_open_one(course):
    shown = parse(course / "site/week 1.html").select(".still")[-1]
    assert list(shown.stripped_strings) == ["Second", "2"]


def test_hidden_input_is_on_the_page_only(course):
    assert "tqdm" in parse(course / "site/week 1.html").text
    assert "tqdm" not in parse(course / "site/week 1.slides.html").text


@pytest.mark.slow
def test_links_lead_round_the_site_without_a_network(course):
    with visit(course / "site/index.html") as (page, faults):
        assert "GalgenTX" in page.content()  # the author of a photo that must be credited
        page.get_by_role("link", name="Go", exact=True).click()
        assert page.locator(":target").text_content() == "Part two"
        assert page.get_by_alt_text("Mine").evaluate("picture => picture.naturalWidth") == 8
        assert page.locator("main a").all_text_contents() == ["Up", "Far"]
        for name, file in [("Slides", "1.slides.html#1"), ("Page", "1.html"), ("Up", "index.html")]:
            page.get_by_role("link", name=name, exact=True).first.click()
            page.wait_for_url(f"**/*{file}")
    assert faults == []


def test_the_command_exports_the_bundled_notebooks_from_a_scratch_folder(
    tmp_path, monkeypatch, capsys
):
    bundle, files = tmp_path / "bundle", export.files
    save(bundle / "01.ipynb", text("# One & only"), code("open('litter', 'w').close()"))
    monkeypatch.setattr(export, "files", lambda x: bundle if "notebooks" in x else files(x))
    monkeypatch.setattr(sys, "argv", ["xaikit", "export", str(tmp_path / "site")])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert not stop.value.code
    assert capsys.readouterr().out == f"Open {tmp_path / 'site/index.html'}\n"
    assert [path.name for path in bundle.iterdir()] == ["01.ipynb"]
    links = parse(tmp_path / "site/index.html").select(".entry a")
    assert {a.text: a["href"] for a in links} == {
        "One & only": "01.html",
        "Slides": "01.slides.html",
    }


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr(export, "executed", lambda *arguments: nullcontext())


@pytest.mark.parametrize(
    ("source", "cause"),
    [("1 / 0", "ZeroDivisionError: division by zero"), ("import os; os._exit(1)", "kernel died")],
)
def test_a_failure_names_notebook_and_cell_and_writes_nothing(tmp_path, source, cause):
    path = save(tmp_path / "bad.ipynb", text("# Bad"), code("1"), code(source), code("2"))
    with pytest.raises(XaikitError, match=f"bad.ipynb failed in cell 3, .*{cause}"):
        export_site(tmp_path / "site", [path])
    assert list((tmp_path / "site").iterdir()) == []


def test_only_untouched_exports_are_replaced(tmp_path, no_kernel):
    path, site = save(tmp_path / "a.ipynb", text("Old")), tmp_path / "site"
    export_site(site, [path])
    (site / "notes.html").write_text("Mine")
    export_site(site, [save(path, text("Renewed"))])
    assert "Renewed" in parse(site / "a.html").text
    assert (site / "notes.html").read_text() == "Mine"

    for content in [(site / "a.html").read_bytes().replace(b"Renewed", b"Edited"), b"Mine", b""]:
        (site / "a.html").write_bytes(content)
        with pytest.raises(XaikitError, match="a.html is in the way"):
            export_site(site, [path])
        assert (site / "a.html").read_bytes() == content


def test_solutions_from_an_earlier_export_do_not_stay_unnoticed(tmp_path, no_kernel):
    old = save(tmp_path / "old.ipynb", text("Secret", tags=["solution"]))
    new, site = save(tmp_path / "new.ipynb", text("Task")), tmp_path / "site"
    export_site(site, [old])
    assert "Secret" in parse(site / "old.html").text
    with pytest.raises(XaikitError, match="old.html .* shows solutions"):
        export_site(site, [new], solutions=False)
    export_site(site, [old, new], solutions=False)
    assert not any("Secret" in path.read_text("utf-8") for path in site.iterdir())


def test_worked_exercises_are_stubs_again_without_solutions(tmp_path, no_kernel):
    (lesson,) = (read(path) for path in lessons() if path.stem.startswith("05"))
    stub = next(cell.source for cell in lesson.cells if "xk.check(dice)" in cell.source)
    own = 'import math\nSecret = 1\ndef mine(x, n=2):\n    "Task"\n    return Secret\n'
    path = save(
        tmp_path / "a.ipynb",
        code(f"# Secret plan\n{stub.replace('None', 'Secret')}", tags=["exercise"]),
        code("def dice(a, b, c):\n    return Secret  # a second try, in a new cell"),
        code("dice = lambda *a: Secret"),
        code(own + "xk.check(mine)", tags=["exercise"]),
        code("def broken(:\n    Secret", tags=["exercise"]),
        code("def other():\n    return 1\ncheck(other)"),
    )
    export_site(tmp_path / "site", [path], solutions=False)
    assert not any("Secret" in path.read_text("utf-8") for path in (tmp_path / "site").iterdir())
    shown = [block.text.strip() for block in parse(tmp_path / "site/a.html").select(".code")]
    head = 'import math\n\n\ndef mine(x, n=2):\n    """Task"""\n'
    assert shown[:3] == [stub] * 3 and shown[5] == "def other():\n    return 1\ncheck(other)"
    assert shown[3] == head + "    return None  # your code here\n\n\nxk.check(mine)"
    export_site(tmp_path / "site", [path])
    assert "Secret" in parse(tmp_path / "site/a.html").text


def test_unworked_lessons_lose_nothing_with_their_answers():
    for path in lessons():
        restore_stubs(notebook := read(path))
        assert notebook == read(path)


@pytest.mark.slow
def test_ctrl_c_says_one_line_and_leaves_no_kernel_and_no_page(tmp_path):
    waiting = "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True)"
    path = save(tmp_path / "a.ipynb", code(f"{waiting}; time.sleep(600)"))
    command = [sys.executable, "-m", "xaikit", "export", tmp_path / "site", "--source", path]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "pid").exists() and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == "xaikit: Stopped before the end.\n"
    assert process.returncode == 130 and list((tmp_path / "site").iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_bad_sources_are_named(tmp_path, no_kernel):
    (tmp_path / "empty").mkdir()
    (tmp_path / "script.py").write_text("print(1)")
    (tmp_path / "data.ipynb").write_text("[1]")
    for names, message in [
        (["missing.ipynb"], "no notebook at .*missing"),
        (["empty"], "no notebook at .*empty"),
        (["script.py"], "script.py is not a Jupyter notebook"),
        (["data.ipynb"], "data.ipynb is not a Jupyter notebook"),
        ([save(tmp_path / "a/x.ipynb"), save(tmp_path / "b/x.ipynb")], "both be called x.html"),
        ([save(tmp_path / "index.ipynb")], "both be called index.html"),
        ([save(tmp_path / "c.ipynb", text("![](lost.png)"))], "c.ipynb, cell 1, .*lost.png"),
    ]:
        with pytest.raises(XaikitError, match=message):
            export_site(tmp_path / "site", [tmp_path / name for name in names])


@pytest.mark.parametrize(
    ("source", "parent"),
    [
        ("Text $|a_1| < b_2$ more", "p"),
        ("$$\n|a_1|\n< b_2\n$$", "p"),
        ("- One\n- $|a_1| < b_2$", "li"),
        ("| x | y |\n|---|---|\n| 1 | $|a_1| < b_2$ |", "td"),
        ("<details><summary>Why</summary>$|a_1| < b_2$</details>", "details"),
        ("<details><summary>Why</summary>\n\n$|a_1| < b_2$\n\n</details>", "details"),
        (r"Text \(|a_1| < b_2\) more", "p"),
        (r"Text \\(|a_1| < b_2\\) more", "p"),
        ("\\[\n|a_1| < b_2\n\\]", "p"),
        (r"- \\[|a_1| < b_2\\]", "li"),
        ("\\begin{equation}|a_1| < b_2\\end{equation}", "p"),
    ],
)
def test_formulas_become_mathml_anywhere(source, parent):
    (math,) = parse(markdown(source)).select(f"{parent} math")
    assert math.text == "|a1|<b2"
    assert len(math.select("msub")) == 2


@pytest.mark.parametrize(
    "source", ["`$a$`", "```python\nx = '$a$'\n```", "\\$a\\$", "Costs 5$.\n\nOr 6$."]
)
def test_other_dollars_stay(source):
    html = parse(markdown(source))
    assert not html.math
    assert html.text.count("$") == 2


def test_escaped_brackets_and_code_are_no_formulas():
    html = parse(markdown(r"See \[1\] and \[2\], or `\(a\)`."))
    assert html.text.strip() == r"See [1] and [2], or \(a\)."


@pytest.mark.slow
def test_an_operator_has_room_between_words_as_between_letters(tmp_path):
    forms = ["a {} b", r"\text{{hits}} {} \text{{misses}}", r"\frac{{\text{{a}} {} \text{{b}}}}2"]
    formulas = [form.format(sign) for sign in "-+=" for form in forms] + ["n! - 1"]
    notebook = new_notebook(cells=[text(" ".join(f"$${x}$$" for x in formulas))])
    with visit(write_deck(notebook, tmp_path)) as (page, _):
        gaps = page.locator("mo:not(:text('!'))").evaluate_all(
            """signs => signs.map(sign => {
                const [a, b] = [sign.previousSibling, sign].map(x => x.getBoundingClientRect());
                return (b.left - a.right) / b.width;
            })"""
        )
    assert len(gaps) == len(formulas) and min(gaps) > 0.2


def test_aligned_rows_and_text_in_formulas():
    rows = parse(mathml(r"\begin{aligned} a &= 1 \\ b &= 2 \end{aligned}")).select("mtr")
    assert [[cell.text for cell in row.select("mtd")] for row in rows] == [["a", "=1"], ["b", "=2"]]
    assert parse(mathml(r"\text{<b>}")).mtext.text == "<b>"


@pytest.mark.parametrize(
    ("latex", "shown"),
    [(r"\arg\max_p \log L", "argmaxplogL"), (r"\lVert x \rVert", "‖x‖"), (r"\big\{1{,}0", "{1,0")],
)
def test_common_notation(latex, shown):
    assert parse(mathml(latex)).math.text == shown


def test_hidden_input_hands_its_mark_to_its_output(tmp_path):
    cells = [code("a", "slide", ["hide-input"]), code("b", "fragment", ["hide-input"])]
    for cell in cells:
        cell.outputs = [new_output("stream", text=cell.source * 2)]
    (slide,) = typeset(new_notebook(cells=cells), tmp_path / "x.ipynb").slides()
    shown = [(parse(block.html).text, block.slide) for block in slide]
    assert shown == [("aa", "slide"), ("bb", "fragment")]


def test_without_slide_marks_each_heading_begins_a_slide(tmp_path):
    cells = [new_markdown_cell(source) for source in ("# A", "a", "## B", "b", "b")]
    slides = typeset(new_notebook(cells=cells), tmp_path / "x.ipynb").slides()
    assert [len(slide) for slide in slides] == [2, 3]


@pytest.mark.slow
def test_keys_turn_slides_and_fragments_and_each_slide_prints_on_a_page(tmp_path):
    cells = [text("# One", "slide"), text("Later", "fragment"), text("Aside", "notes")]
    cells += [text("Two", "subslide"), text("Skipped", "skip"), text("## Three", "slide")]
    with visit(write_deck(new_notebook(cells=cells), tmp_path), 1920, 1200) as (page, faults):
        box = page.locator(".slide:visible").bounding_box()
        assert box == {"x": 0, "y": 60, "width": 1920, "height": 1080}
        for key, shown, number in [
            ("ArrowLeft", ["One"], "1 / 3"),
            ("ArrowRight", ["One", "Later"], "1 / 3"),
            ("Space", ["Two"], "2 / 3"),
            ("End", ["Three"], "3 / 3"),
            ("ArrowRight", ["Three"], "3 / 3"),
            ("PageUp", ["Two"], "2 / 3"),
        ]:
            page.keyboard.press(key)
            assert page.locator(".block:visible").all_inner_texts() == shown
            assert page.locator(".number:visible").inner_text() == number
        page.reload()
        assert page.locator(".number:visible").inner_text() == "2 / 3"
        assert len(re.findall(rb"/Type /Page\b", page.pdf(prefer_css_page_size=True))) == 3
    assert faults == []


@pytest.mark.slow
def test_a_crowded_slide_continues_and_loses_nothing(tmp_path):
    cells = [text("## Long", "slide"), *(text(f"Cell {n}") for n in range(50))]
    with visit(write_deck(new_notebook(cells=cells), tmp_path)) as (page, _):
        slides = page.evaluate(MEASURE)
        blocks = [block.strip() for block in page.locator(".block").all_text_contents()]
    assert blocks == ["Long", *(f"Cell {n}" for n in range(50))]
    assert all(slide["scale"] >= 0.85 and not slide["overflows"] for slide in slides)


@pytest.mark.slow
def test_an_opened_answer_stays_on_its_slide(tmp_path):
    answer = f"<details><summary>Answer</summary>\n\n{paragraphs(17)}\n\n</details>"
    notebook = new_notebook(cells=[text(answer, "slide")])
    assert_slides_fit(notebook, tmp_path)
    with visit(write_deck(notebook, tmp_path)) as (page, _):
        last = page.get_by_text("Line 16")
        assert not last.is_visible()
        page.get_by_text("Answer").click()
        box = last.bounding_box()
        assert box["y"] + box["height"] <= page.locator("footer").bounding_box()["y"]


@pytest.mark.slow
def test_the_slide_check_names_each_fault(tmp_path):
    remote = code("styled", "slide")
    link = '<link rel="stylesheet" href="https://example.invalid/a.css">'
    remote.outputs = [new_output("display_data", {"text/html": link})]
    cells = [
        text("## Fine", "slide"),
        text(f"## Tall\n\n{paragraphs(40)}", "slide"),
        text("## Wide\n\n<div style='width: 2000px'>x</div>", "slide"),
        text("## Typo\n\n$\\farc{1}{2}$ and $x^$", "slide"),
        remote,
    ]
    with pytest.raises(AssertionError) as failure:
        assert_slides_fit(new_notebook(cells=cells), tmp_path)
    for fault in ['"Tall" shrank', '"Wide" shrank', "formula: \\farc", "formula: x^", "a.css"]:
        assert fault in str(failure.value)
    assert "Fine" not in str(failure.value)
