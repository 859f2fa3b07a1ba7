"""`show`, slices of explanations, and `plot_curves`."""

import re
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

import xaikit as xk
from tests.nets import seeded
from xaikit import XaikitError
from xaikit.analysis.curves import draw_curves
from xaikit.evaluation.plan import make_plan
from xaikit.plots import show_grids, spread


def pixels(ax):
    return np.asarray(ax.images[0].get_array())


def small(outputs=3, **options):
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 5 * 7, outputs)))
    return xk.wrap_model(net, **options)


IMAGES = torch.rand(4, 3, 5, 7, generator=torch.Generator().manual_seed(0))


def test_the_three_styles(shapes_model, shapes):
    relevance = torch.zeros(1, 64, 64)
    relevance[0, :20], relevance[0, -20:] = 1, -1
    e = xk.explain(shapes_model, shapes[0], relevance)
    grey = e.images[0].mean(0).numpy()

    assert (pixels(xk.show(e, style="plain").axes[1]) == e.heatmap()[0].numpy()).all()
    overlay = pixels(xk.show(e).axes[1])
    assert np.ptp(overlay[20:-20], axis=2).max() == 0 < np.ptp(overlay[:20], axis=2).min()
    for rows in (slice(20), slice(20, -20)):  # the image shows in hot and in cold parts
        assert np.corrcoef(overlay[rows].mean(2).ravel(), grey[rows].ravel())[0, 1] > 0.95

    figure = xk.show(e, style="signed")
    red, _, blue = pixels(figure.axes[1]).transpose(2, 0, 1)
    assert (red > blue)[:20].all() and (blue > red)[-20:].all() and (red == blue)[20:-20].all()
    assert [t.get_text() for t in figure.legends[0].texts] == ["evidence for", "evidence against"]


def test_captions_give_the_file_the_prediction_and_any_other_class(shapes_model, shapes):
    p = shapes_model(shapes.images[:1]).softmax(1)[0]
    right, other = (xk.explain(shapes_model, shapes[0], target=t) for t in ("circle", "cross"))
    assert xk.show(right).axes[0].get_title() == f"shape_0000\ncircle {p[0]:.0%}"
    assert re.search(r"\ncircle \d+%\nwhy cross \(<?\d+%\)\?$", xk.show(other).axes[0].get_title())
    labels = [ax.get_xlabel()[:9] for ax in xk.show(right, other).axes]
    assert labels == ["", "", "why cross"]


def test_captions_of_a_regressor_and_of_several_labels():
    model = small(1, task="regression")
    title = xk.show(xk.explain(model, IMAGES[:1], "saliency")).axes[0].get_title()
    assert title == f"0\noutput = {model(IMAGES[:1]).item():.3g}"
    model = small(task="multilabel", classes=list("abc"))
    p, index = model(IMAGES[:1]).sigmoid()[0].max(0)
    title = xk.show(xk.explain(model, IMAGES[:1], "saliency")).axes[0].get_title()
    assert title == f"0\n{'abc'[index]} {p:.0%}"


@pytest.mark.parametrize(("images", "explainers"), [(1, 15), (2, 7), (6, 2)])
def test_no_text_overprints_or_leaves_the_figure(images, explainers, shapes_model):
    names = [f"a/very/long/folder/with/IMG_{i}.jpeg" for i in range(images)]
    e = xk.explain(shapes_model, xk.Samples(xk.make_shapes(images).images, names=names))
    titles = [f"integrated_gradients(steps={i}, baseline='blur')" for i in range(explainers)]
    figure = xk.show([e] * explainers, titles=titles)
    figure.picture()
    texts = [t for ax in figure.axes for t in (ax.title, ax.yaxis.label) if t.get_text()]
    boxes = [text.get_window_extent() for text in texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert len({text.get_text() for text in texts}) == images + explainers


@pytest.mark.parametrize(
    ("size", "images", "explainers"),
    [((8, 8), 6, 1), ((8, 8), 1, 5), ((4, 12), 3, 1), ((12, 4), 1, 3), ((6, 8), 4, 2)],
)
def test_wide_letters_and_long_captions_stay_whole_at_any_shape(size, images, explainers):
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * size[0] * size[1], 2)))
    model = xk.wrap_model(net, classes=["MALIGNANT MELANOMA", "Wombat or mammoth"])
    names = [f"WWW_MMM_2024_DSC_0000{i}.JPEG" for i in range(images)]
    samples = xk.Samples(torch.full((images, 3, *size), 0.5), names=names)
    e = xk.explain(model, samples, "saliency", target=0, against=1)
    figure = xk.show([e] * explainers, titles=["WOMBAT GRADIENTS"] * explainers, style="signed")
    figure.picture()
    texts = [t for ax in figure.axes for t in (ax.title, ax.yaxis.label) if t.get_text()]
    boxes = [part.get_window_extent() for part in [*texts, *figure.legends]]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.padded(-1).contains(*xy) for box in boxes for xy in box.corners())


def test_an_image_without_a_title_is_shown_under_its_name(shapes):
    figure = xk.show(shapes[:3], titles=np.array(["a", "b"]))
    assert [ax.get_title() for ax in figure.axes] == ["a", "b", "shape_0002"]


def test_a_grid_may_require_gradients():
    (ax,) = show_grids({"a": torch.tensor([[0.25]], requires_grad=True)}).axes
    assert ax.texts[0].get_text() == "0.25"


def test_too_many_images_give_a_spread_of_classes(shapes_model):
    assert spread(list("aaaabbbc"), 5) == [0, 1, 4, 5, 7]
    assert spread([None] * 9, 2) == [0, 1]
    by_class = xk.make_shapes(16)[np.arange(16).reshape(4, 4).T.ravel()]
    for thing in (by_class, xk.explain(shapes_model, by_class)):
        figure = xk.show(thing, limit=4)
        assert [ax.get_title()[:10] for ax in figure.axes[:4]] == xk.make_shapes(4).names
        assert figure.legends[0].texts[0].get_text() == "4 of 16 images"
    titled = xk.show(by_class, titles=list("wxyz"), limit=4)  # titles go with the first images
    assert np.allclose(pixels(titled.axes[1]), by_class.images[1].permute(1, 2, 0))


def test_show_refuses_what_it_cannot_draw(shapes_model, shapes):
    e = xk.explain(shapes_model, shapes)
    for wrong, message in [({"style": "overlaid"}, "overlay"), ({"limit": 0}, "limit")]:
        with pytest.raises(XaikitError, match=message):
            xk.show(e, **wrong)
    with pytest.raises(XaikitError, match="1 titles for 2"):
        xk.show(e, e, titles=["one"])
    with pytest.raises(XaikitError, match="no images"):
        xk.show(e[:0])


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(1, 3), [1, 2]),
        (-1, [3]),
        (torch.tensor(2), [2]),
        ("2", [2]),
        (["3", 0], [3, 0]),
        (torch.tensor([False, True, False, True]), [1, 3]),
        (np.array([True, False, False, True]), [0, 3]),
    ],
)
def test_a_slice_keeps_each_images_settings_and_contrast(index, rows):
    from captum.attr import IntegratedGradients

    method = xk.configure(IntegratedGradients, baselines=IMAGES.flip(0), n_steps=2)
    e = xk.explain(small(), IMAGES, method, target=0, against=[1, 2, 2, 1])
    part = e[index]
    assert part.names == [str(row) for row in rows] and part.captions == [
        e.captions[i] for i in rows
    ]
    assert part.attribution.equal(e.attribution[rows]) and part.images.equal(IMAGES[rows])
    whole = xk.score(e, "max_sensitivity")  # which explains again
    assert whole.isfinite().all() and torch.allclose(xk.score(part, "max_sensitivity"), whole[rows])


def test_bad_indices():
    e = xk.explain(small(), IMAGES, "saliency")
    assert [one.names for one in e] == [["0"], ["1"], ["2"], ["3"]]
    for index, message in [("cat", "cat"), ([True, False], "2 .* for 4 images"), (1.5, "position")]:
        with pytest.raises(XaikitError, match=message):
            e[index]


def area(ax):
    deletion, insertion = ax.lines[:2]
    return np.trapezoid(insertion.get_ydata() - deletion.get_ydata(), deletion.get_xdata())


@pytest.mark.parametrize("settings", [{}, {"steps": 3, "fill": "black"}])
@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_the_area_between_the_curves_is_the_relevance_gain(settings, task):
    job = small(task=task), IMAGES, ["saliency", "edges"]
    figure = xk.plot_curves(*job, target=1, batch_size=3, **settings)
    scores = xk.evaluate(*job, "relevance_gain", target=1, **settings)
    gains = scores.groupby("explainer")["value"].mean()
    for ax, name in zip(figure.axes, ["saliency", "edges", "center"], strict=True):
        assert ax.get_title().startswith(name) and f"gain {gains[name]:.2f}" in ax.get_title()
        assert area(ax) == pytest.approx(gains[name], abs=1e-6)
        assert len(ax.lines) == 3  # with the random order


def test_curves_from_a_plan_leave_out_what_is_undefined():
    maps = IMAGES.mean(1) * torch.tensor([0, 1, 1, 1])[:, None, None]
    samples, models = xk.Samples(IMAGES), {"a": small(), "$b{": small()}
    plan = make_plan(models, samples, {"mine": maps, "cam": "grad_cam"}, "sparseness")
    for images in (plan.batches(samples, None), plan.read(samples)):
        mine, cam, _ = draw_curves(plan, images, "a").axes
        assert mine.get_title().endswith("on 3 images") and cam.texts[0].get_text() == "undefined"
    both = draw_curves(plan, plan.read(samples))
    assert both.axes[1].get_title().startswith("mine · $b{") and both.picture()
    with pytest.raises(xk.NotApplicable):
        xk.plot_curves(small(), samples, "grad_cam")


def test_plot_scores_says_why_a_panel_is_empty(shapes_model, shapes):
    scores = xk.evaluate(shapes_model, shapes.images, "edges", ["iou", "sparseness"])
    empty, full = xk.plot_scores(scores).axes
    assert "needs a box" in empty.texts[0].get_text() and not full.texts


def test_plot_scores_gives_each_group_a_row():
    samples = xk.Samples(IMAGES, [0, 1, 0, 1])
    job = small(classes=list("abc")), samples, ["saliency", "input_x_gradient"], "sparseness"
    summary = xk.summarize(xk.evaluate(*job, controls=False), against="saliency", by="label")
    (ax,) = xk.plot_scores(summary).axes
    rows = [text.get_text() for text in ax.get_yticklabels()]
    assert rows == [f"{name} · {label}" for name in job[2] for label in "ab"]
    dots = {rows[int(dot.get_ydata()[0])]: dot.get_xdata()[0] for dot in ax.lines[1::2]}
    assert dots == {f"{row.explainer} · {row.label}": row.mean for row in summary.itertuples()}
