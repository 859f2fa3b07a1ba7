import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import xaikit as xk
from tests.browser import chromium
from tests.folders import write_shapes
from tests.nets import linear, random
from xaikit.runs import report
from xaikit.runs.report import side_by_side

MARKUP = "<img src=x onerror=alert(1)> & $\\frac{$"


def section(page, name):
    return re.search(f'<h2 id="{name}">(.*?)<h2', page, re.DOTALL)[1]


def rows(html):
    found = (re.findall("<td.*?>(.*?)</td>", row) for row in html.split("<tr"))
    return [row for row in found if row]


def planted(shares, masks):
    """Heatmaps with these shares of their energy inside the masks."""
    inside, shares = masks.float(), torch.tensor(shares).view(-1, 1, 1)
    spread = [part / part.sum((1, 2), keepdim=True) for part in (inside, 1 - inside)]
    return shares * spread[0] + (1 - shares) * spread[1]


@pytest.mark.parametrize("better, winner", [("higher", "good"), ("lower", "poor")])
def test_the_page_holds_the_planted_numbers(tmp_path, shapes_model, better, winner):
    @xk.metric(direction=better)
    def energy(heatmap, mask):
        return xk.metrics.pixel_energy(heatmap, mask)

    samples, shares = xk.make_shapes(8), [0.5, 0.9, 0.3, 0.8, 0.4, 0.7, 0.6, 0.2]
    maps = {
        "poor": planted([share - 0.1 for share in shares], samples.masks),
        "good": planted(shares, samples.masks),
    }
    page = xk.make_report(shapes_model, samples, maps, energy, tmp_path).read_text("utf-8")
    summary = rows(section(page, "summary"))
    assert ["good", "0.550"] in summary and ["poor", "0.450"] in summary
    assert [row[3:5] for row in summary if len(row) > 2] == [["8", "0"]] * 6
    # Eight gaps of one sign: 2 of the 256 ways to flip them are as extreme.
    pair, gap = ("good − poor", "0.100") if better == "higher" else ("poor − good", "-0.100")
    assert rows(section(page, "pairs")) == [[pair, gap, f"{gap} to {gap}", "8", "0.008", winner]]
    order = [int(x) for x in re.findall(r"<div>shape_(\d+)", section(page, "examples"))]
    assert order == [1, 3, 5, 4, 2, 7][:: 1 if better == "higher" else -1] * 2


def test_canonization_is_compared_in_pairs_and_rounding_is_no_difference(tmp_path, shapes_model):
    models = {"plain": shapes_model, "folded": xk.canonize(shapes_model)}
    job = (models, xk.make_shapes(10), ["saliency", "lrp_epsilon_plus"], "sparseness")
    page = xk.make_report(*job, tmp_path, controls=False).read_text("utf-8")
    pairs = {row[0]: row for row in rows(section(page, "pairs")) if row[1] == "folded − plain"}
    assert pairs["saliency"][-1] == "the same"
    means = xk.load_scores(tmp_path).groupby(["explainer", "model"])["value"].mean()
    gap = means["lrp_epsilon_plus", "folded"] - means["lrp_epsilon_plus", "plain"]
    assert gap > 0.05 and pairs["lrp_epsilon_plus"][2::4] == [f"{gap:.3f}", "folded"]


def test_the_curves_enclose_the_metrics_areas(tmp_path, shapes_model, shapes, monkeypatch):
    figures = []
    monkeypatch.setattr(report.pages, "embed", lambda figure, kind: figures.append(figure))
    xk.make_report(shapes_model, shapes, "grad_cam", "relevance_gain", tmp_path, steps=4)
    means = xk.load_scores(tmp_path).groupby("explainer")["value"].mean()
    for ax, name in zip(figures[2].axes, ["grad_cam", "center"], strict=True):
        deleted, inserted = (np.trapezoid(x.get_ydata(), x.get_xdata()) for x in ax.lines[:2])
        assert inserted - deleted == pytest.approx(means[name], abs=1e-5)


def conclusion_of(tmp_path, *job, **options):
    page = xk.make_report(*job, folder=tmp_path, **options).read_text("utf-8")
    (sentences,) = xk.load_scores(tmp_path).attrs["conclusions"].values()
    assert page.index(sentences[0]) < page.index("<img") < page.index("<table")
    return sentences


def test_the_report_opens_with_an_answer_that_no_cheat_wins(tmp_path, shapes_model):
    def deaf(net, images, target):
        return xk.explainers.grad_cam(net, images, net(images).argmax(1))

    job = shapes_model, xk.make_shapes(16), [deaf, "saliency", "grad_cam"]
    first, *rest = conclusion_of(tmp_path, *job)
    assert first.startswith("Use grad_cam:")
    assert "Not shown to beat the controls: saliency." in rest
    assert "deaf is ruled out: it hardly depends on the class (correlation 1.00)." in rest
    assert any(sentence.startswith("On pixel_energy") for sentence in rest)


@pytest.mark.parametrize(
    "count, metric, options, answer",
    [
        (8, "relevance_gain", {}, "No explainer is recommended"),
        (3, "relevance_gain", {}, "There are too few images"),
        (8, "relevance_gain", {"controls": False}, "there is no control"),
        (8, "sparseness", {}, "name no explainer"),
    ],
)
def test_the_report_names_no_explainer_without_grounds(tmp_path, count, metric, options, answer):
    net, inputs = linear([3.0, 2, 1, -1, -2, -3]), random(count, 6)
    worst = {"backwards": -xk.explain(net, inputs, "input_x_gradient", 0).attribution}
    assert answer in conclusion_of(tmp_path, net, inputs, worst, metric, target=0, **options)[0]


def test_an_explainer_without_scores_is_not_said_to_fail_a_hurdle(tmp_path):
    def deaf(net, inputs, target):
        return inputs

    net, inputs = linear([3.0, 2, 1, -1, -2, -3]), random(3, 6)
    metrics = ["relevance_gain", "parameter_randomization"]
    explainers = {"deaf": deaf, "blank": torch.zeros(3, 6)}
    first, *rest = conclusion_of(tmp_path, net, inputs, explainers, metrics, target=0)
    assert first == "None of these explainers can be trusted: each one is ruled out."
    assert "blank is ruled out: it has no score on relevance_gain for any image." in rest
    assert "deaf is ruled out: it hardly depends on the weights (correlation 1.00)." in rest
    assert "– to –" not in (tmp_path / "report.html").read_text("utf-8")


def test_class_names_in_the_wrong_order_are_noticed(tmp_path, shapes_model, shapes):
    backwards = xk.wrap_model(shapes_model, classes=shapes_model.classes[::-1])
    for model, hits in ((shapes_model, 4), (backwards, 0)):
        file = xk.make_report(model, shapes, "edges", "iou", tmp_path / str(hits), controls=False)
        page = file.read_text("utf-8")
        assert f"for {hits} of the 4 images" in page
        assert ("near chance" in page) == (hits == 0)


def test_unlabelled_images_get_no_accuracy(tmp_path, shapes_model, shapes):
    file = xk.make_report(shapes_model, shapes.images, "edges", "iou", tmp_path, controls=False)
    page = file.read_text("utf-8")
    assert "No labels" in page and "predicts the" not in page


def test_the_page_does_not_show_where_the_files_lie(tmp_path, shapes_model):
    photos, boxes = write_shapes(tmp_path / "O'Hara private (2)", 4)
    (photos / "shape_0001.png").write_text("no picture")
    (photos / "shape_0002.png").unlink()
    with pytest.warns(UserWarning, match="shape_0001"):
        file = xk.make_report(shapes_model, xk.load_samples(photos, boxes), folder=tmp_path / "out")
    page = file.read_text("utf-8")
    assert "shape_0001.png" in page and "shape_0002.png" in page
    assert "private" not in page and tmp_path.name not in page


@pytest.mark.parametrize(
    "text, shown",
    [
        (
            "Cannot read /home/a b/x.png: bad file '/home/a b/x.png'",
            "Cannot read x.png: bad file 'x.png'",
        ),
        (r"Both C:\Users\me\a.txt and 'C:\\Users\\me\\b.txt'", "Both a.txt and 'b.txt'"),
        ("Both /a/b.txt and /a/c.txt", "Both b.txt and c.txt"),
        ("cats/small/tom.jpg is 1 / 2 or 3 / 4", "cats/small/tom.jpg is 1 / 2 or 3 / 4"),
    ],
)
def test_only_absolute_paths_lose_their_folders(text, shown):
    assert report.FOLDERS.sub("", text) == shown


def test_side_by_side_keeps_the_order_of_the_run():
    scores = pd.DataFrame(
        [
            (model, "x", explainer, metric, a + b + c)
            for model, a in (("without", 0.1), ("with", 0.2))
            for explainer, b in (("z", 0.01), ("a", 0.02))
            for metric, c in (("iou", 0.001), ("deletion", 0.002))
        ],
        columns=["model", "image", "explainer", "metric", "value"],
    )
    assert side_by_side(xk.summarize(scores)).to_dict("split") == {
        "index": ["z", "a"],
        "columns": ["iou ↑", "deletion ↓"],
        "data": [["0.111 / 0.211", "0.112 / 0.212"], ["0.121 / 0.221", "0.122 / 0.222"]],
    }


@pytest.mark.filterwarnings("error")
def test_one_image_with_no_mask_and_an_empty_heatmap(tmp_path, shapes_model, shapes):
    explainers = {"blank": torch.zeros(1, 64, 64)}
    file = xk.make_report(
        shapes_model, shapes.images[:1], explainers, "iou", tmp_path, controls=False
    )
    page = file.read_text("utf-8")
    assert "needs a box or a mask" in page and "Comparisons need two" in page
    assert not re.search(r"\bnan\b", re.sub('src=".*?"', "", page))


def test_vectors_get_tables_alone(tmp_path):
    inputs = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    file = xk.make_report(
        nn.Linear(3, 2), inputs, "saliency", "sparseness", tmp_path, controls=False
    )
    page = file.read_text("utf-8")
    assert "not normalised" in page and page.count("<img") == 1


@pytest.mark.slow
def test_in_a_browser_names_stay_text_and_nothing_is_fetched(tmp_path, shapes_model):
    classes = [f"{MARKUP} class {i}" for i in range(4)]
    photos, boxes = write_shapes(tmp_path, 4, classes)
    (photos / "shape_0003.png").write_bytes((photos / "shape_0003.png").read_bytes()[:200])
    samples = xk.load_samples(photos, boxes)
    samples.names = [f"{MARKUP} file {i}" for i in range(4)]
    model = xk.wrap_model(shapes_model, classes=classes, name=f"{MARKUP} model")
    job = ({f"_{MARKUP} explainer": "grad_cam"}, {f"{MARKUP} metric": "iou"})
    with pytest.warns(UserWarning, match="file 3"):
        file = xk.make_report(model, samples, *job, tmp_path / "out", command=f"{MARKUP} command")
    with chromium(width=420) as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        text = page.inner_text("body")
        for what in ("file 0", "file 3", "class 1", "model", "explainer", "metric", "command"):
            assert f"{MARKUP} {what}" in text
        assert [url for url in fetched if not url.startswith("data:")] == [file.as_uri()]
        sources = page.evaluate("[...document.images].map(image => image.src)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert len(sources) == 4
    for source in sources:
        assert np.std(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))) > 10
