"""The widgets, the command line, and what is paid once."""

import io
import itertools
import subprocess
import sys
import tempfile
from functools import partial

import ipywidgets
import numpy as np
from captum import attr
from matplotlib.figure import Figure

import xaikit as xk
from tests.benchmark.timing import Row
from xaikit.core.isolation import private_copy
from xaikit.widgets.board import CURVES, THRESHOLDS


def widget_rows(s):
    widget, explanation = xk.explore(s.model, s.samples), s.explain("grad_cam", 1)
    image, heatmap, mask = explanation.images[0], explanation.heatmap()[0], explanation.masks[0]
    curves = [[overlap(heatmap, mask, t) for t in THRESHOLDS] for overlap, *_ in CURVES.values()]
    shown, readings = explanation.explanation_map()[0], {}

    def redraw(threshold):
        figure = Figure((9.6, 2.75), dpi=150)
        photo, heat, faded, chart = figure.subplots(1, 4)
        for ax, pixels in ((photo, image), (heat, heatmap[None]), (faded, shown)):
            ax.imshow(pixels.permute(1, 2, 0).numpy())
            ax.set_axis_off()
        photo.contour(mask, [0.5])
        photo.contourf(heatmap, [threshold, 2], alpha=0.4)
        heat.contour(mask, [0.5])
        chart.plot(THRESHOLDS, np.transpose(curves), label=list(CURVES))
        chart.axvline(threshold)
        chart.legend()
        figure.savefig(io.BytesIO(), format="png")
        readings["IoU"] = round(xk.metrics.iou(heatmap, mask, threshold).item(), 2)

    slider = ipywidgets.FloatSlider(0.5, max=0.99, step=0.01)
    slider.observe(lambda change: redraw(change.new), "value")  # what `interact` wires up

    def move(control, values, read=lambda: 0):
        values = itertools.cycle(values)

        def work(count):
            control.value = next(values)
            return read()

        return work

    ours = move(widget.controls["threshold"], [0.3, 0.6], lambda: float(widget.readings["IoU"]))
    theirs = move(slider, [0.3, 0.6], lambda: readings["IoU"])
    yield Row("widget: move the threshold", ours, "matplotlib redraw", theirs, 5, once=True)
    back = move(widget.controls["explainer"], ["saliency", "grad_cam"])
    back(1), back(1)
    yield Row("widget: go back to an explainer", back, once=True)
    widget = xk.explore(s.model, s.samples)
    yield Row("widget: a new image", move(widget.controls["image"], s.samples.names[1:]), once=True)


def start_up_rows(s, source):
    def python(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return 0

    def first_call(name, count):
        model = private_copy(s.model, shared=s.model.parameters())
        return xk.explain(model, s.samples[0], name).attribution.sum().item()

    def without_fast_copy(name):
        model = private_copy(s.model)
        return lambda count: xk.explain(model, s.samples[0], name)

    def command(count):
        with tempfile.TemporaryDirectory() as folder:
            options = ["--model", s.name, "--limit", str(count), "--out", folder, *source]
            python("-m", "xaikit", "evaluate", "--explainer", "grad_cam", *options)

    image, target = s.images[:1], s.target[:1]
    peers = {  # they keep nothing between calls, so each of theirs is a first call
        "grad_cam": ("Captum", attr.LayerGradCam(s.hookable, s.layer).attribute),
        "saliency": ("Captum", attr.Saliency(s.whole).attribute),
        "integrated_gradients": (
            "Captum",
            partial(attr.IntegratedGradients(s.whole).attribute, n_steps=32),
        ),
        "lrp_epsilon_plus": ("Zennit", partial(s.zennit, "lrp_epsilon_plus")),
    }
    for name, (peer, explain) in peers.items():
        ours = partial(first_call, name)
        theirs = lambda n, explain=explain: explain(image, target=target).sum().item()  # noqa: E731
        label = f"first call on a new model: {name}"
        yield Row(label, ours, peer, theirs, target=1, tolerance=None, once=True)
    for name in ("grad_cam", "saliency", "integrated_gradients"):
        yield Row(f"without a fast copy: {name}", without_fast_copy(name), once=True)
    yield Row("canonize", lambda n: xk.canonize(s.model), once=True)
    yield Row("command: xaikit --help", lambda n: python("-m", "xaikit", "--help"), once=True)
    yield Row(
        "command: import xaikit, up to explain",
        lambda n: python("-c", "import xaikit; xaikit.explain"),
        "import torch",
        lambda n: python("-c", "import torch"),
        once=True,
    )
    yield Row("command: xaikit evaluate, Grad-CAM and controls, to the report", command, whole=True)
