"""The kit's own work, with a model that costs next to nothing. It bounds what a GPU can gain."""

from torch import nn

import xaikit as xk
from tests.benchmark.timing import Row
from tests.nets import Net, seeded

LIGHT = ["pixel_energy", "iou", "pointing_game", "average_drop", "sparseness"]


def free_model():
    def flow(s, x):
        return s.head(s.features(x[:, :, 16::32, 16::32]).mean((2, 3)))

    net = seeded(lambda: Net(flow, features=nn.Conv2d(3, 8, 1), head=nn.Linear(8, 1000)))
    return xk.wrap_model(net, mean=0.5, std=0.25, size=224)


def rows(files):
    model, tensors = free_model(), xk.Samples(files.images, masks=files.masks)

    def evaluate(metrics, controls):
        options = {"controls": controls, "progress": False}
        return lambda n: xk.evaluate(model, tensors[:n], "grad_cam", metrics, **options)

    yield Row("read and predict", lambda n: xk.predict(model, files[:n]))
    yield Row("Grad-CAM and controls, five light metrics", evaluate(LIGHT, True))
    yield Row("Grad-CAM and controls, the default metrics", evaluate(None, True))
    yield Row("deletion and insertion", evaluate(["deletion", "insertion"], False))
    yield Row("smoothgrad", lambda n: xk.explain(model, tensors[:n], "smoothgrad"))
    yield Row("road", evaluate("road", False))
