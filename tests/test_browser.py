import pytest
from playwright.sync_api import expect

from tests.browser import chromium, jupyter_lab, run_notebook


@pytest.mark.slow
def test_a_lesson_responds_in_jupyterlab(tmp_path):
    with jupyter_lab(tmp_path) as address, chromium() as page:
        assert page.request.get(f"{address}/api/contents").status == 403  # the token is on
        run_notebook(page, address, "05_ground_truth")
        widget = page.locator(".xk", has=page.get_by_text("explainer", exact=True)).first
        picture, numbers = widget.locator("img"), widget.locator(".xk-tiles")
        picture.scroll_into_view_if_needed()
        size = widget.bounding_box()["height"]

        def changes(action):
            before, text = picture.screenshot(), numbers.text_content()
            source = picture.get_attribute("src")
            action()
            expect(numbers).not_to_have_text(text, timeout=60_000)
            expect(picture).not_to_have_attribute("src", source, timeout=60_000)
            expect(widget.locator(".xk-busy")).to_have_count(0, timeout=60_000)
            assert picture.screenshot() != before
            assert widget.bounding_box()["height"] == size

        changes(lambda: widget.locator(".noUi-base").click(position={"x": 30, "y": 1}))
        changes(lambda: widget.get_by_label("explainer").select_option(label="Centre blob"))
        expect(widget.locator("img")).to_have_count(1)
        expect(widget.locator(".xk-error")).to_have_count(0)
