import pytest
import torch
from PIL import Image
from torch import nn

import xaikit as xk
from tests.lessons.harness import drive
from xaikit.model.working import WorkingCopy

SHOWN = ["image", "class", "explainer", "threshold", "fill", "complement", "canonized"]


@pytest.fixture
def passes(monkeypatch):
    """Counts the calls that any explanation or score must make to reach a model."""
    calls, normalize = [], WorkingCopy.normalize
    monkeypatch.setattr(WorkingCopy, "normalize", lambda *args: calls.append(1) or normalize(*args))
    return calls


def test_the_threshold_and_going_back_call_no_model(shapes_model, shapes, passes):
    widget = xk.explore(shapes_model, shapes)
    first, size = bytes(widget.picture.value), widget.frame.size
    widget.controls["explainer"].value = "saliency"
    assert passes
    passes.clear()
    widget.controls["explainer"].value = "grad_cam"
    assert bytes(widget.picture.value) == first
    widget.controls["threshold"].value = 0.2
    assert not passes and bytes(widget.picture.value) != first and widget.frame.size == size
    expected = xk.score(xk.explain(shapes_model, shapes[0]), "iou", threshold=0.2)
    assert widget.readings["IoU"] == f"{expected.item():.2f}"


def test_every_explainer_and_every_setting_works(shapes_model, shapes):
    widget = xk.explore(shapes_model, shapes)
    for name, settings in widget.settings.items():
        widget.controls["explainer"].value = name
        assert widget.error is None and widget.setting_bar.children == tuple(settings.values())
    for name in ("lrp_gamma", "deeplift", "random"):
        widget.controls["explainer"].value = name
        widget.children, everything = (widget.setting_bar,), widget.children
        drive(widget)
        widget.children = everything
    drive(xk.explore(shapes_model, shapes, ["lrp_epsilon_plus", "grad_cam_pp"], controls=SHOWN))


def test_the_class_list_follows_the_image(resnet18):
    widget = xk.explore(resnet18, xk.load_samples()[["bee", "dog_and_cat"]])
    widget.controls["image"].value = "dog_and_cat"
    assert [index for _, index in widget.controls["class"].options[:2]] == [282, 235]
    assert widget.controls["class"].value == 282


def test_a_failure_shows_in_the_widget_as_text_and_then_clears(shapes_model, shapes):
    def broken(model, images, target):
        assert "Working" in widget.status.value
        raise RuntimeError("<b>no</b>")

    widget = xk.explore(shapes_model, shapes, ["center", broken])
    widget.controls["explainer"].value = "broken"
    assert "&lt;b&gt;no" in widget.status.value
    widget.controls["explainer"].value = "center"
    assert widget.error is None and "xk-error" not in widget.status.value


def test_without_masks_the_overlaps_are_undefined(shapes_model, shapes):
    widget = xk.explore(shapes_model, shapes.images)
    assert widget.readings["IoU"] == "–" != widget.readings["Drop, %"]


def test_a_regressors_value_is_no_percentage(shapes):
    net = nn.Sequential(nn.Conv2d(3, 1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    nn.init.zeros_(net[0].weight)
    nn.init.constant_(net[0].bias, 42.5)
    model = xk.wrap_model(net, task="regression")
    assert list(xk.workbench(model, shapes).editor.readings.values()) == ["42.5"]
    assert xk.explore(model, shapes, "saliency").controls["class"].label.endswith("(42.5)")


def test_live_keeps_its_size_and_leaves_a_still_picture():
    def draw(height=2, colour="red", grid=False):
        figure, ax = xk.figures.panels(height=height)
        ax.plot([0, 1], color=colour)
        ax.grid(grid)
        return figure, {"<height>": height}

    widget = xk.live(draw, height=(1, 3, 1), colour=["blue", "red"], grid=False)
    size = widget.frame.size
    assert widget.controls["colour"].value == "red"
    widget.controls["height"].value = 3
    assert widget.frame.size == size and "&lt;height&gt;<b>3" in widget.tiles.value
    assert widget._repr_mimebundle_()[0]["image/png"].startswith(b"\x89PNG")
    drive(widget)


@pytest.mark.parametrize(("images", "explainers"), [(1, 1), (1, 8), (3, 4), (5, 2), (9, 1), (9, 2)])
def test_show_has_a_panel_for_each_picture(images, explainers, shapes_model):
    explanation = xk.explain(shapes_model, xk.make_shapes(images))
    figure = xk.show([explanation] * explainers)
    assert sum(ax.get_visible() for ax in figure.axes) == images * (explainers + 1)
    assert figure.picture().width <= 1350


def test_plots_note_an_empty_heatmap_and_keep_text_as_text(shapes_model, shapes):
    name = r"$\broken{ $"
    explanation = xk.explain(shapes_model, shapes[0], torch.zeros(1, 64, 64))
    figure = xk.show({name: explanation})
    assert "all zero" in figure.axes[1].texts[0].get_text() and figure.axes[1].get_title() == name
    scores = xk.evaluate({name: shapes_model}, shapes, {name: "saliency"}, {name: "iou"})
    for drawn in (
        figure,
        xk.plot_scores(scores),
        xk.show(xk.Samples(shapes.images[0], names=[name])),
    ):
        assert drawn.picture().getextrema()[0][0] < 50


def test_a_slider_keeps_a_fractional_start_and_slips_with_live_are_named():
    def draw(x):
        return Image.new("RGB", (9, 9)), {1: x}

    assert xk.live(draw, x=(0.5, 4.5, 1)).readings == {"1": "0.50"}
    for choices in (0, 10), ("a", "b", "c"):
        with pytest.raises(xk.XaikitError, match="low, high, step"):
            xk.live(draw, x=choices)
    with pytest.raises(xk.XaikitError, match="not NoneType"):
        xk.live(lambda x: None, x=True)
