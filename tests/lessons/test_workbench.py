import io
from datetime import UTC, datetime

import nbformat
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import xaikit as xk
from tests.browser import chromium, jupyter_lab, run_notebook
from tests.lessons.harness import Lesson, drive
from xaikit.samples.containers import Box


def sideways_jpeg():
    """As a phone saves it: upright it is 40 wide and 80 high."""
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((80, 40)).save(buffer, "jpeg", exif=exif)
    return buffer.getvalue()


def upload(bench, name, content):
    file = {"name": name, "type": "", "size": len(content), "content": memoryview(content)}
    bench.editor.upload.value = [file | {"last_modified": datetime.now(UTC)}]


def set_controls(live, **values):
    for name, value in values.items():
        live.controls[name].value = value


@pytest.fixture
def bench(shapes_model):
    return xk.workbench(shapes_model, xk.make_shapes(8), ["saliency", "grad_cam"])


class TestNotebook(Lesson):
    name = "workbench"

    def test_the_report_is_of_all_the_photos(self, lesson):
        assert set(lesson["scores"]["image"]) == set(xk.load_samples().names)
        assert len(lesson["verdicts"]) == 9


def test_an_upload_gets_a_box_and_is_scored(bench, shapes_model):
    name = shapes_model.classes[1]
    upload(bench, "mine.jpg", sideways_jpeg())
    set_controls(bench.editor, across=(0, 20), down=(20, 60), label=name)
    assert bench.editor.error is None
    (sample,) = bench.samples["mine"].items()
    assert (sample.label, sample.objects) == (name, (Box(0, 20, 20, 60, name),))
    scores = xk.evaluate(shapes_model, bench.samples, "uniform", "pixel_energy", controls=False)
    assert (len(scores), scores["value"].iloc[-1]) == (9, 0.25)


def test_one_box_changes_and_the_others_stay(resnet18):
    samples = xk.load_samples()[["dog", "dog_and_cat"]]
    bench, (cat, dog) = xk.workbench(resnet18, samples), next(samples[1].items()).objects
    set_controls(bench.editor, image="dog_and_cat", box=1)
    assert not bench.editor.changed
    set_controls(bench.editor, across=(10, 200), box=2, down=(0, 9))
    objects = next(bench.samples[1].items()).objects
    assert objects[:2] == (cat, Box(10, dog.top, 200, dog.bottom, dog.label))
    assert (objects[2].bottom, objects[2].label) == (9, "tiger cat")
    bench.editor.undo.click()
    assert next(bench.samples[1].items()) == next(samples[1].items())


def test_mistakes_are_shown_and_change_nothing(bench):
    upload(bench, "<b>notes.jpg", b"text")
    assert "Cannot read the image &lt;b&gt;notes.jpg" in bench.editor.status.value
    set_controls(bench.editor, label="no such class")
    assert "Unknown class" in bench.editor.status.value
    bench.editor.keep.click()
    assert "nothing to save" in bench.editor.status.value
    assert not bench.editor.changed


def test_a_damaged_first_photo_does_not_stop_it(shapes_model, tmp_path):
    (tmp_path / "a.jpg").write_text("text")
    (tmp_path / "b.jpg").write_bytes(sideways_jpeg())
    with pytest.warns(UserWarning, match="a.jpg"):
        editor = xk.workbench(shapes_model, tmp_path).editor
    assert "a.jpg" in str(editor.error)
    set_controls(editor, image="b")
    assert (editor.error, editor.controls["down"].max) == (None, 80)


def test_the_tabs_follow_the_photo_and_its_box(bench):
    upload(bench, "mine.jpg", sideways_jpeg())
    for right, energy in (10, "0.25"), (20, "0.50"):
        bench.selected_index = 0
        set_controls(bench.editor, across=(0, right))
        bench.selected_index = 1
        (explorer,) = bench.children[1].children
        set_controls(explorer, explainer="uniform")
        assert explorer.readings["Pixel energy"] == energy
    bench.selected_index = 2
    (comparison,) = bench.children[2].children
    assert (comparison.controls["image"].value, len(comparison.scores)) == ("mine", 2)
    drive(comparison)


def test_labels_that_the_model_lacks_are_compared_on_the_prediction(shapes_model):
    foreign = xk.Samples(xk.make_shapes(1).images, ["dog"])
    plain, told = (xk.workbench(shapes_model, foreign, target=x) for x in (None, "prediction"))
    plain.selected_index = told.selected_index = 2
    assert "Unknown class" in plain.children[2].children[0].value
    assert len(told.children[2].children[0].scores) == 2


def test_what_is_saved_loads_again_and_overwrites_nothing(bench, tmp_path):
    set_controls(bench.editor, across=(4, 12))
    for _ in range(2):
        upload(bench, "=mine.jpg", sideways_jpeg())
    set_controls(bench.editor, down=(8, 24))
    first, second = bench.save(tmp_path / "kept"), bench.save(tmp_path / "kept")
    assert (first.name, second.name) == ("kept", "kept-2")
    assert (first / "photos/=mine.jpg").read_bytes() == sideways_jpeg()
    again = xk.load_samples(first / "photos", first / "boxes.csv")
    assert set(again.names) == {bench.samples.names[0], "=mine", "=mine-2"}
    assert torch.equal(again["=mine-2"].masks, bench.samples["=mine-2"].masks)
    assert again["=mine-2"].masks.any()


def test_best_and_worst_follow_the_direction(bench, shapes_model):
    scores = xk.evaluate(shapes_model, bench.samples, bench.explainers, ["iou", "deletion"])
    values = scores.set_index(["explainer", "metric", "image"])["value"].sort_index()
    widget = bench.best_and_worst(scores)
    assert list(widget.shown.values()) == sorted(values["saliency", "iou"])[:5]
    set_controls(widget, explainer="grad_cam", metric="deletion")
    assert next(iter(widget.shown)) == values["grad_cam", "deletion"].idxmax()
    set_controls(widget, end="best")
    assert next(iter(widget.shown)) == values["grad_cam", "deletion"].idxmin()
    with pytest.raises(xk.XaikitError, match="Give the workbench smoothgrad"):
        bench.best_and_worst(xk.evaluate(shapes_model, bench.samples[:1], "smoothgrad", "iou"))


@pytest.mark.slow
def test_uploading_and_drawing_in_a_browser(tmp_path):
    code = "import xaikit as xk\nxk.workbench(xk.load_model('shapes'), xk.make_shapes(2))"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    (photo := tmp_path / "phone.jpg").write_bytes(sideways_jpeg())
    with jupyter_lab(tmp_path) as address, chromium() as page:
        run_notebook(page, address, "mine")
        editor, patient = page.locator(".xk").first, {"timeout": 120_000}
        with page.expect_file_chooser() as chooser:
            editor.locator(".widget-upload").click()
        chooser.value.set_files(photo)
        expect(editor.locator(".widget-readout").last).to_have_text("0 – 80", **patient)
        track = editor.locator(".noUi-base").last
        track.locator(".noUi-handle").first.drag_to(track, target_position={"x": 60, "y": 1})
        expect(editor.locator("select").last).to_contain_text("1: object", **patient)
        editor.get_by_role("button", name="Save").click()
        expect(editor).to_contain_text("Saved in my-photos", **patient)
        page.get_by_role("tab", name="Explore").click()
        expect(page.locator(".xk").last).to_contain_text("Pixel energy", **patient)
    saved = xk.load_samples(tmp_path / "my-photos/photos", tmp_path / "my-photos/boxes.csv")
    (box,) = next(saved["phone"].items()).objects
    assert (box.left, box.right, box.bottom) == (0, 40, 80)
    assert 0 < box.top < 40
