import json

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import GradientShap, Saliency
from PIL import Image
from scipy import stats

import xaikit as xk
from tests.nets import linear, random
from xaikit.samples.containers import Sample
from xaikit.summary import paired_test


def test_a_row_per_score_with_controls_and_settings(shapes_model, shapes):
    scores = xk.evaluate(shapes_model, shapes, ["grad_cam"], ["iou", "average_drop"], threshold=0.3)
    assert list(scores)[:5] == ["model", "image", "explainer", "metric", "value"]
    assert list(scores.explainer.unique()) == ["grad_cam", "random", "center", "uniform", "edges"]
    assert len(scores) == 4 * 5 * 2 and set(scores.model) == {"shapes"}
    expected = xk.metrics.iou(xk.explain(shapes_model, shapes).heatmap(), shapes.masks, 0.3)
    assert (
        scores.query("explainer == 'grad_cam' and metric == 'iou'").value.tolist()
        == expected.tolist()
    )
    settings = json.loads(json.dumps(scores.attrs["settings"]))
    assert settings["metrics"] == {
        "iou": {"threshold": 0.3},
        "average_drop": {"fill": "black", "complement": False},
    }
    assert settings["models"]["shapes"]["explainers"]["grad_cam"]["layer"] == "stage4"


def test_each_score_names_its_label_prediction_and_target():
    models = {
        "yes": xk.wrap_model(linear(torch.ones(1, 4, 4)), classes=["cat", "dog"]),
        "no": xk.wrap_model(linear(-torch.ones(1, 4, 4)), classes=["cat", "dog"]),
    }
    samples = xk.Samples(random(3, 1, 4, 4), labels=["DOG", 0, None])
    scores = xk.evaluate(models, samples, "saliency", ["sparseness", "deletion"], batch_size=2)
    assert list(scores)[5:] == ["label", "prediction", "target"]
    assert scores.drop(columns=["explainer", "metric", "value"]).fillna(
        ""
    ).drop_duplicates().values.tolist() == [
        ["yes", "0", "dog", "cat", "dog"],
        ["no", "0", "dog", "dog", "dog"],
        ["yes", "1", "cat", "cat", "cat"],
        ["no", "1", "cat", "dog", "cat"],
        ["yes", "2", "", "cat", "cat"],
        ["no", "2", "", "dog", "cat"],
    ]


def test_a_label_that_the_model_lacks_keeps_its_own_name():
    samples = xk.Samples(random(1, 1, 4, 4), labels=[2], classes=["a", "b", "emu"])
    model = linear(torch.ones(1, 4, 4))
    scores = xk.evaluate(model, samples, "saliency", "sparseness", target="prediction")
    assert scores.iloc[0, 5:].tolist() == ["emu", "class 0", "class 0"]


def test_the_default_metrics_are_those_that_apply(shapes_model, shapes):
    def defaults(model, samples):
        scores = xk.evaluate(model, samples, "input_x_gradient", controls=False)
        assert scores.value.notna().all()
        return list(scores.metric.unique())

    usual = ["relevance_gain", "class_correlation", "parameter_randomization"]
    assert defaults(shapes_model, shapes) == [*usual, "pixel_energy", "rank_accuracy"]
    assert defaults(shapes_model, shapes.images) == usual
    assert defaults(torch.nn.Linear(9, 3), random(2, 9)) == usual
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 1))
    assert defaults(xk.wrap_model(net, task="regression"), random(2, 1, 4, 4)) == usual[::2]


def test_explains_once_for_all_metrics_in_bounded_batches(shapes_model):
    sizes = []

    def counted(model, images, target):
        sizes.append(len(images))
        return images

    model = xk.wrap_model(shapes_model, device="cpu")  # a GPU's batches are larger
    xk.evaluate(model, xk.make_shapes(120), counted, ["iou", "sparseness"], controls=False)
    assert sum(sizes) == 120 and max(sizes) < 60


def test_a_second_model_explains_the_first_ones_prediction():
    def target_of(target):
        return target

    models = {"yes": linear(torch.ones(1, 4, 4)), "no": linear(-torch.ones(1, 4, 4))}
    scores = xk.evaluate(models, random(3, 1, 4, 4), "saliency", target_of, controls=False)
    assert scores.value.tolist() == [0] * 6 and set(scores.model) == {"yes", "no"}


def test_models_that_order_their_classes_differently_explain_the_same_one():
    net = linear(random(1, 4, 4))
    flipped = linear(random(1, 4, 4))
    flipped[1].weight.data = flipped[1].weight.data.flip(0)
    models = {
        "a": xk.wrap_model(net, classes=["x", "y"]),
        "b": xk.wrap_model(flipped, classes=["y", "x"]),
    }
    a, b = xk.evaluate(models, random(1, 1, 4, 4), "saliency", "deletion", controls=False).value
    assert a == pytest.approx(b)


def test_runs_can_be_joined_and_keep_their_direction(shapes_model, shapes):
    names = ("grad_cam", "saliency")
    runs = [xk.evaluate(shapes_model, shapes, n, "average_drop", complement=True) for n in names]
    summary = xk.summarize(pd.concat(runs))
    assert len(summary) == 6 and set(summary.direction) == {"higher"}


def test_others_explainers_score_like_built_in_ones(shapes_model, shapes, tmp_path):
    def mine(model, images, target):
        images.requires_grad_()
        model(images).gather(1, target[:, None]).sum().backward()
        return images.grad.cpu().numpy()

    attribution = xk.explain(shapes_model, shapes, "saliency").attribution
    for name, values in zip(shapes.names, attribution, strict=True):
        np.save(tmp_path / f"{name}.npy", values)
    captum = xk.configure(Saliency, abs=False)
    explainers = ["saliency", mine, captum, {"array": attribution, "folder": tmp_path}]
    metrics = ["pixel_energy", "deletion(steps=4)", "max_sensitivity(draws=1)"]
    scores = xk.evaluate(shapes_model, shapes, explainers, metrics, controls=False, batch_size=3)
    table = scores.pivot(index=["metric", "image"], columns="explainer", values="value")
    assert table.loc[metrics[2], ["array", "folder"]].isna().all(axis=None)  # cannot explain again
    assert table.isna().sum().sum() == 8 and table.shape == (12, 5)
    assert table.sub(table["saliency"], axis=0).abs().max(axis=None) < 1e-3


def test_stored_pictures_must_be_grey(shapes_model, shapes, tmp_path):
    path = tmp_path / "shape_0000.png"
    Image.fromarray(shapes.masks[0].numpy()).save(path)
    assert xk.score(xk.explain(shapes_model, shapes[0], tmp_path), "iou") == 1
    Image.new("RGB", (8, 8), "red").save(path)
    with pytest.raises(xk.XaikitError, match="in colour"):
        xk.explain(shapes_model, shapes[0], tmp_path)
    with pytest.raises(xk.XaikitError, match="no heatmap for 'shape_0001'"):
        xk.explain(shapes_model, shapes, tmp_path)


def test_a_random_captum_method_is_seeded_by_image(shapes_model, shapes):
    method, state = (
        xk.configure(GradientShap, baselines=random(2, 3, 64, 64)),
        torch.get_rng_state(),
    )
    together = xk.explain(shapes_model, shapes, method).attribution
    assert torch.equal(xk.explain(shapes_model, shapes[2], method).attribution[0], together[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_users_metric_cannot_spoil_the_next_one(shapes_model, shapes):
    @xk.metric(direction="lower")
    def area(heatmap, above=0.5):
        return heatmap.gt_(above).mean((1, 2))

    scores = xk.evaluate(shapes_model, shapes, "grad_cam", [area, "pixel_energy"], above=0.9)
    summary = xk.summarize(scores).query("explainer == 'grad_cam'")
    explanation = xk.explain(shapes_model, shapes)
    expected = [(explanation.heatmap() > 0.9).float(), xk.score(explanation, "pixel_energy")]
    assert summary["mean"].tolist() == pytest.approx([values.mean().item() for values in expected])
    assert summary.direction.tolist() == ["lower", "higher"]


def test_an_unreadable_image_is_named_and_counted(shapes_model, shapes, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a picture")
    items = [*shapes.items(), Sample(tmp_path / "broken.jpg")]
    samples = xk.Samples.lazy([*shapes.names, "broken"], items.__getitem__)
    with pytest.warns(UserWarning, match="broken"):
        scores = xk.evaluate(shapes_model, samples, "grad_cam", "sparseness", controls=False)
    assert xk.summarize(scores)[["n", "undefined"]].values.tolist() == [[4, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": "IoU"}, "Unknown metric"),
        ({"metrics": "iou", "treshold": 0.2}, "Did you mean 'threshold'"),
        ({"metrics": "iou", "threshold": 50}, "from 0 to 1"),
        ({"fill": "grey"}, "black, mean, blur"),
        ({"metrics": [{"a": "iou"}, {"a": "iou(threshold=0.1)"}]}, "Two metrics"),
        ({"metrics": []}, "at least one"),
        ({"explainers": "integrated_gradients", "metrics": "deletion", "steps": 5}, "Say which"),
        ({"explainers": [lambda m, x, t: x, lambda m, x, t: -x]}, "Name them in a dict"),
        ({"metrics": lambda heatmaps: 0}, "Did you mean 'heatmap'"),
        ({"metrics": lambda heatmap: heatmap.sum()}, "1 scores for 4 images"),
    ],
)
def test_mistakes_are_named(arguments, message, shapes_model, shapes):
    with pytest.raises(xk.XaikitError, match=message):
        xk.evaluate(shapes_model, shapes, **arguments)


def table(metric, **columns):
    rows = [("m", str(i), k, metric, v) for k, vs in columns.items() for i, v in enumerate(vs)]
    return pd.DataFrame(rows, columns=["model", "image", "explainer", "metric", "value"])


@pytest.mark.parametrize(
    ("metric", "control", "verdict"),
    [
        ("iou", "center", "better"),
        ("average_drop", "random", "worse"),
        ("average_drop(complement=True)", "center", "better"),
    ],
)
def test_the_verdict_is_paired_and_follows_the_direction(metric, control, verdict):
    spread = np.arange(7.0)
    scores = table(
        metric, mine=[*spread + 0.01, np.nan], center=[*spread, 3], random=[*spread - 1, 2]
    )
    row = xk.summarize(scores).iloc[0]
    assert (row.n, row.undefined, row.control, row.verdict) == (7, 1, control, verdict)
    assert (row["mean"], row.p) == pytest.approx((3.01, 2 / 2**7))  # all seven signs agree


def test_the_interval_matches_the_normal_one_for_many_images():
    values = np.random.default_rng(0).normal(0.5, 0.1, 400)
    row = xk.summarize(table("iou", mine=values, center=values)).iloc[0]
    half = 1.96 * values.std() / 20
    assert (row.low, row.high) == pytest.approx(
        (values.mean() - half, values.mean() + half), abs=1e-3
    )
    assert (row.verdict, row.p) == ("unclear", 1)


def test_the_test_for_thousands_of_images_matches_a_t_test():
    gaps = np.random.default_rng(0).normal(0.05, 1, 3000)
    assert paired_test(gaps, 0 * gaps)[1] == pytest.approx(
        stats.ttest_1samp(gaps, 0).pvalue, rel=0.02
    )


def test_the_summary_reads_well_and_keeps_text_as_text():
    summary = xk.summarize(table("iou", **{"<b>mine": [0.5, 0.7], "center": [0.1, np.nan]}))
    assert "iou ↑" in repr(summary) and "0.500 to 0.700" in repr(summary)
    assert "&lt;b&gt;mine" in summary._repr_html_()
    with pytest.raises(xk.XaikitError, match="twice"):
        xk.summarize(pd.concat([table("iou", mine=[1]), table("iou", mine=[0])]))
