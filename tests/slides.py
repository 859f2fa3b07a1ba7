"""Looking at an executed notebook's slide deck in Chromium."""

from contextlib import contextmanager

from tests.browser import chromium
from xaikit.course.pages import render, typeset

# On a slide 720 pixels high, this leaves prose 21 pixels high and code 15.
LEGIBLE = 0.8
MEASURE = """() => [...document.querySelectorAll('.slide')].map((slide, index) => {
    slide.querySelectorAll('details').forEach(answer => answer.open = true);
    slide.style.display = 'flex';
    const frame = slide.querySelector('.frame');
    const overflows = frame.scrollHeight > frame.clientHeight
        || frame.scrollWidth > frame.clientWidth;
    slide.style.display = '';
    return {
        name: `slide ${index + 1}, "${slide.dataset.title}"`,
        scale: +slide.dataset.scale,
        continued: 'continued' in slide.dataset,
        overflows,
        formulas: [...slide.querySelectorAll('.failed-formula, merror')].map(x => x.textContent),
    };
})"""


@contextmanager
def visit(path, width=1280, height=720):
    """The open page, and a list of its script errors and of all that it tried to load."""
    with chromium(width, height) as page:
        faults = []

        def refuse(route):
            faults.append(f"network request: {route.request.url}")
            route.abort()

        page.route(lambda url: not url.startswith("file:"), refuse)
        page.on("pageerror", lambda error: faults.append(f"script error: {error}"))
        page.on("console", lambda x: x.type == "error" and faults.append(f"refused: {x.text}"))
        page.goto(path.as_uri())
        yield page, faults


def write_deck(executed_notebook, folder):
    deck = folder / "deck.html"
    lesson = typeset(executed_notebook, folder / "deck.ipynb")
    deck.write_text(render("slides.html", lesson), encoding="utf-8")
    return deck


def assert_slides_fit(executed_notebook, tmp_path):
    """With every answer open, each slide fits at a legible size, and needs no network."""
    with visit(write_deck(executed_notebook, tmp_path)) as (page, faults):
        slides = page.evaluate(MEASURE)
    assert slides
    for slide in slides:
        if slide["overflows"]:
            faults.append(f"{slide['name']} overflows")
        if not slide["scale"] >= LEGIBLE:
            faults.append(f"{slide['name']} shrank to {slide['scale']}, below {LEGIBLE}")
        faults += [f"{slide['name']} has a failed formula: {x}" for x in slide["formulas"]]
    assert not faults, "\n".join(faults)
