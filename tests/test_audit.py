"""`audit`, on networks whose weights say where they look, on the shapes, and on real photos."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import xaikit as xk
from tests import watermarks
from tests.nets import seeded
from xaikit import XaikitError
from xaikit.analysis.regions import as_mask, controls, recurring_mark
from xaikit.shapes import TAG

SIDE = 32
CORNER = (slice(26, 30), slice(2, 8))  # at the bottom left
CENTRE = (slice(12, 20), slice(12, 20))
NAMES = ["plain", "<b>$bright{"]


def noise(count, seed=0, shape=(3, SIDE, SIDE)):
    return 0.3 + 0.2 * torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def lit(*places, count=32):
    """Noise, in which every other image is bright in some places."""
    images, labels = noise(count), torch.arange(count) % 2
    for rows, columns in places:
        images[1::2, :, rows, columns] += 0.4
    return images, labels


def reader(*places, outputs=2, **options):
    """Its last logit is 4 for each place that is bright, or -4 if none is."""
    layer = seeded(lambda: nn.Linear(3 * SIDE * SIDE, outputs))
    weight = torch.zeros(outputs, 3, SIDE, SIDE)
    for rows, columns in places:
        weight[-1, :, rows, columns] = 20 / weight[-1, :, rows, columns].numel()
    layer.weight.data, layer.bias.data = weight.flatten(1), torch.zeros(outputs)
    layer.bias.data[-1] = -4 - 8 * len(places)
    return xk.wrap_model(nn.Sequential(nn.Flatten(), layer), **options)


def covers(box, place):
    return as_mask(box, (SIDE, SIDE))[place].all()


def audit(model, samples, **options):
    return xk.audit(model, samples, "input_x_gradient", progress=False, **options)


@pytest.fixture(scope="module")
def cheat():
    return audit(reader(CORNER, classes=NAMES), xk.Samples(*lit(CORNER)))


def test_it_names_the_region_and_the_class(cheat):
    first = cheat.suspects[0]
    assert first.group == NAMES[1] and first.is_mark and covers(first.box, CORNER)
    assert first.hiding.before == pytest.approx(torch.tensor(4.0).sigmoid().item(), abs=0.005)
    assert first.heat == pytest.approx(1) and first.hiding.control == 0
    assert repr(cheat).startswith("Suspect: the model relies on the bottom left")
    assert "from 98% to 2% (an equal region elsewhere: 98%)" in cheat.conclusion[1]


def test_hiding_it_changes_that_class_alone_and_the_control_none(cheat):
    table = cheat.hide()
    assert table.index.tolist() == ["all images", *NAMES[::-1]]
    assert table["accuracy"].to_numpy().tolist() == [[1, 0.5, 1], [1, 0, 1], [1, 1, 1]]
    assert table["answers changed"].to_numpy().tolist() == [[0.5, 0], [1, 0], [0, 0]]
    assert "changes 50% of the model's answers" in repr(table) and "<b>" not in table._repr_html_()
    box = cheat.suspects[0].box
    edges = box.left, box.top, box.right, box.bottom
    for same in (cheat.suspects[0], box, edges, as_mask(box, (SIDE, SIDE)).numpy()):
        assert cheat.hide(same).equals(table)
    swapped = cheat.hide(as_mask(box, (SIDE, SIDE)).flip(1))
    assert swapped["answers changed"].iloc[0].tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ("corner", "A region is"),
        ((1, 2, 3), "A region is"),
        ((0, 0, 99, 9), "outside"),
        ((0, 0, 0.2, 0.2), "fractions"),
        ((0, 0, SIDE, SIDE), "leave some"),
        (torch.zeros(SIDE, SIDE), "cover some"),
        (torch.ones(5, 5), "shape"),
    ],
)
def test_bad_regions(cheat, region, message):
    with pytest.raises(XaikitError, match=message):
        cheat.hide(region)


def test_the_page_keeps_names_as_text(cheat):
    page = cheat._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;$bright{" in page and page.count("<img") == 3
    assert cheat.show(1).axes[1].get_title() == "mean heatmap"
    with pytest.raises(XaikitError, match="plain"):
        cheat.show("plane")


def test_a_central_object_is_not_suspect():
    found = audit(reader(CENTRE), xk.Samples(*lit(CENTRE)))
    assert not found.findings and repr(found).startswith("Nothing is suspect")
    with pytest.raises(XaikitError, match="no region"):
        found.hide()
    assert found.hide((10, 10, 22, 22))["answers changed"].iloc[0].tolist() == [0.5, 0]


def test_a_mark_that_the_model_ignores_is_named_but_not_suspect():
    found = audit(reader(CENTRE), xk.Samples(*lit(CENTRE, CORNER)))
    assert not found.suspects and covers(found.marks[0].box, CORNER)
    assert "not shown to rely on it" in found.conclusion[0]


def test_a_mark_that_is_not_needed_but_misleads_is_suspect():
    first = audit(reader(CENTRE, CORNER), xk.Samples(*lit(CENTRE, CORNER))).suspects[0]
    assert covers(first.box, CORNER) and first.hiding.change < 0.03 and first.pasting.change > 0.9


def test_a_pasted_mark_is_judged_by_its_own_class_though_the_model_mostly_errs_on_that():
    images, labels = lit(CORNER)
    images[1:20:2, :, CENTRE[0], CENTRE[1]] -= 0.3
    found = audit(reader(CENTRE, CORNER), xk.Samples(images, labels))
    assert len(found.mistakes) == 10 and found.suspects[0].pasting.change > 0.9


def test_without_labels_it_goes_by_predictions():
    found = audit(reader(CORNER), lit(CORNER)[0])
    assert found.suspects[0].group == "class 1" and found.mistakes.empty
    assert "accuracy" not in found.hide()


def test_mistakes_come_with_the_most_confident_first():
    images, labels = lit(CORNER)
    images[3, :, CORNER[0], CORNER[1]] += 0.05
    labels[[1, 3]] = 0
    found = audit(reader(CORNER), xk.Samples(images, labels))
    assert found.mistakes["image"].tolist() == ["3", "1"] and "30 of the 32" in repr(found)
    assert found.show(0).axes[2].get_title() == "3\nwrong: class 1 99%"


def test_kinds_of_heatmap_and_their_shares():
    maps = torch.zeros(20, SIDE, SIDE)
    maps[:5, :8, :8] = maps[5:, 12:20, 12:20] = 1
    found = xk.audit(reader(CENTRE), noise(20), maps * noise(20)[:, 0])
    common, rare = found.survey.kinds(np.arange(20))
    assert (common.share, common.place, rare.share, rare.place) == (
        0.75,
        "middle",
        0.25,
        "top left",
    )
    assert sorted(rare.rows) == [0, 1, 2, 3, 4]


def test_a_multilabel_model_and_a_regressor():
    images, _ = lit(CORNER)
    several = audit(reader(CORNER, task="multilabel"), xk.Samples(images, 1))
    assert covers(several.suspects[0].box, CORNER)
    assert several.mistakes["prediction"].tolist() == ["no class 1"] * 16
    assert several.hide()["accuracy"].iloc[0].tolist() == [0.5, 0, 0.5]

    value = audit(reader(CORNER, outputs=1, task="regression"), images)
    assert covers(value.suspects[0].box, CORNER) and "standard deviations" in repr(value)
    assert value.hide()["output moves by"].iloc[0].tolist() == pytest.approx([4, 0], abs=0.2)
    assert value.show().axes[7].get_title().split("\n")[1].startswith("output = ")


@pytest.mark.slow
def test_a_thousand_classes_of_one_image_each():
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(16 * 20, 1000)))
    found = audit(net, xk.Samples(noise(1000, shape=(1, 16, 20)), range(1000)))
    assert not found.findings and "no class alone" in repr(found) and len(repr(found)) < 2000
    assert found.survey.heatmaps.nbytes == 1000 * 4096
    assert len(repr(found.hide((0, 0, 4, 4))).splitlines()) < 30


def test_unreadable_files_unknown_labels_and_too_few_images(tmp_path, shapes_model):
    (tmp_path / "blob").mkdir()
    Image.new("RGB", (80, 50), "teal").save(tmp_path / "blob/good.png")
    (tmp_path / "blob/bad.png").write_bytes(b"no picture")
    with pytest.warns(UserWarning, match="bad"):
        samples = xk.load_samples(tmp_path)
    found = xk.audit(shapes_model, samples, "grad_cam")
    assert len(found.table) == 1 and found.conclusion[0].startswith("No shortcut was sought")
    assert "bad" in found.notes[0] and "no class for 'blob'" in found.notes[-1]
    assert found._repr_html_().count("<img") == 1
    with pytest.raises(XaikitError, match="None of the images"):
        xk.audit(shapes_model, samples[:1], "grad_cam")
    with pytest.raises(xk.NotApplicable, match="needs images"):
        xk.audit(nn.Linear(3, 2), torch.zeros(9, 3))


def test_a_model_without_a_gradient_gets_occlusion():
    model = reader(CORNER)
    model.net.register_forward_hook(lambda net, x, y: y.new_tensor(y.tolist()))
    assert xk.audit(model, noise(2)).explainer == "occlusion"


@pytest.mark.parametrize("seed", range(10))
def test_controls_are_equal_and_noise_has_no_mark(seed):
    rng = np.random.default_rng(seed)
    size, region = rng.integers(30, 60, 2), rng.integers(1, 10, 2)
    top, left = rng.integers(0, size - region)
    mask = as_mask(xk.Box(left, top, left + region[1], top + region[0]), size)
    assert all(x.sum() == mask.sum() and not (x & mask).any() for x in controls(mask))
    images = noise(40, seed, (1, *size))
    assert recurring_mark(images) is None and recurring_mark(images[[0] * 40]) is None


@pytest.mark.slow
def test_the_tag_of_the_shapes_is_exposed_and_the_clean_model_is_cleared(shapes_model):
    tagged = xk.make_shapes(48, shortcut=True)
    found = xk.audit(xk.load_model("shapes_shortcut"), tagged)
    assert {x.group for x in found.suspects} == {"all images", *tagged.classes}
    assert all(as_mask(x.box, (64, 64))[TAG].all() for x in found.suspects)
    _, without, control = found.hide()["accuracy"].iloc[0]
    assert without < 0.4 and control > 0.95
    assert not xk.audit(shapes_model, tagged).suspects
    assert not xk.audit(shapes_model, xk.make_shapes(48)).findings


@pytest.mark.slow
def test_a_watermark_on_real_photos_is_exposed(reference):
    images, labels = watermarks.photos(reference, 96)
    images = watermarks.marked(images, labels, "label", "bottom right")
    model = watermarks.with_head("resnet18.tv_in1k", images[:120], labels[:120])
    found = xk.audit(model, xk.Samples(images[120:], labels[120:]))
    assert "the bottom right" in found.conclusion[0] and found.findings[0].group == "animal"
    assert not any(finding.group == "thing" for finding in found.findings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["audit.md", "pictures.md"])
def test_the_examples_in_the_docs_run(name, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / name).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    if name == "audit.md":  # it quotes the conclusion
        assert " ".join(names["audit"].conclusion[:2]) in " ".join(page.replace(">", "").split())
    else:
        assert Image.open("curves.png").width > 1000
