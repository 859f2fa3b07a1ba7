"""How frames are packed into passes."""

import random as python_random

import pandas as pd
import pytest
import torch
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, plain, random, seeded, suited
from tests.test_contracts import quick
from xaikit.evaluation.registry import CONTROLS, EXPLAINERS, METRICS
from xaikit.model.batching import batch_size_of
from xaikit.model.cache import prepare
from xaikit.model.working import WorkingCopy

IMAGES = random(7, 3, 16, 16)
FRAMED = ["integrated_gradients", "smoothgrad", "occlusion", "rise(masks=40)", "score_cam"]


@pytest.fixture
def sizes(monkeypatch):
    """The number of images in each pass, whichever route it takes."""
    seen, normalize = [], WorkingCopy.normalize
    monkeypatch.setattr(
        WorkingCopy, "normalize", lambda m, x: seen.append(len(x)) or normalize(m, x)
    )
    return seen


@pytest.mark.parametrize("name", [name for name in [*EXPLAINERS, *METRICS] if name not in CONTROLS])
def test_no_pass_is_larger_than_the_batch_size(name, sizes):
    method = name if name == "occlusion" else quick(name)
    job = (method, "sparseness") if name in EXPLAINERS else ("saliency", method)
    xk.evaluate(
        suited(name, plain()), xk.Samples(IMAGES, 0, IMAGES[:, 0] > 0.5), *job, batch_size=3
    )
    assert max(sizes) == 3


@pytest.mark.parametrize("name", FRAMED)
def test_the_frames_of_several_images_fill_a_pass(name, sizes):
    xk.explain(plain(), IMAGES[:4], name, target=0, batch_size=32)
    assert max(sizes) == 32


@pytest.mark.parametrize("name", ["occlusion", "rise(masks=40)"])
def test_the_same_frames_for_another_class_cost_no_passes(name, sizes):
    net, counts = plain(), []
    for metric in ("sparseness", "sparseness", "class_correlation"):
        sizes.clear()
        xk.evaluate(net, IMAGES, name, metric, controls=False)
        counts.append(sum(sizes))
    assert counts[2] == counts[1]


def test_noise_and_the_blank_sheet_share_their_passes(sizes):
    net = plain()
    xk.predict(net, IMAGES)
    sizes.clear()
    scores = xk.evaluate(net, IMAGES, ["random", "uniform"], "deletion(steps=5)", controls=False)
    assert scores["value"][::2].tolist() == scores["value"][1::2].tolist()
    assert sum(sizes) <= 6 * len(IMAGES)


def test_a_users_metric_that_changes_weights_gets_fresh_logits():
    def doubling(model, images):
        before = model.logits(images)
        for weight in model.net[-1].parameters():
            weight.data *= 2
        return model.logits(images)[:, 0] / before[:, 0]

    scores = xk.evaluate(plain(), IMAGES, "saliency", doubling, controls=False)
    assert scores["value"].tolist() == pytest.approx([2] * len(IMAGES))


def test_a_large_batch_size_is_honoured_too(sizes, tmp_path):
    job = (plain(), IMAGES[:5], "saliency", "region_perturbation")
    xk.make_report(*job, tmp_path, batch_size=100, controls=False)
    assert max(sizes) == 100


def test_an_explainers_own_batch_size_stays_its_own():
    def mine(model, images, target, batch_size=1):
        return images * batch_size

    assert torch.equal(xk.explain(plain(), IMAGES, mine, batch_size=5).attribution, 5 * IMAGES)
    with pytest.raises(xk.XaikitError, match="at least 1"):
        xk.evaluate(plain(), IMAGES, batch_size=0)


def test_each_frame_gets_its_own_result_however_they_are_packed():
    net = plain()
    model = prepare(net, (3, 16, 16))
    for seed in range(30):
        rng = python_random.Random(seed)
        frames = random(rng.randint(1, 9), rng.randint(1, 6), 3, 16, 16, seed=seed)
        target = torch.tensor([rng.randrange(3) for _ in frames[0]])
        with batch_size_of(rng.randint(1, 20)):
            found = torch.stack(list(model.each(model.logit, frames, target)))
        expected = torch.stack([net(frame)[range(len(frame)), target] for frame in frames])
        assert gap(found, expected) < 1e-5


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        RuntimeError("MPS backend out of memory"),
        MemoryError(),
    ],
)
def test_passes_halve_when_memory_runs_out(error, sizes):
    room = [3]

    def flow(self, x):
        if len(x) > room[0]:
            raise error
        return self.body(x)

    net, job = (
        Net(flow, body=plain()),
        (IMAGES, ["grad_cam_pp", "integrated_gradients"], "deletion"),
    )
    scores = xk.evaluate(net, *job, batch_size=16, controls=False)
    assert [size for size in sizes if size > 3] == [7]
    expected = xk.evaluate(plain(), *job, controls=False)
    pd.testing.assert_series_equal(scores.value, expected.value, atol=1e-5)
    room[0] = 0
    with pytest.raises(type(error)):
        xk.evaluate(net, *job)


def test_another_error_is_raised_at_once(sizes):
    def flow(self, x):
        if len(x) > 3:
            raise RuntimeError("a fault in the model")
        return self.body(x)

    with pytest.raises(RuntimeError, match="a fault"):
        xk.explain(Net(flow, body=plain()), IMAGES, "saliency", target=0)
    assert sizes[-1] == 7


def test_a_wider_model_gets_smaller_passes(monkeypatch):
    def size(width):
        layers = lambda: [nn.Conv2d(3, width, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]  # noqa: E731
        return prepare(seeded(lambda: nn.Sequential(*layers())), (3, 224, 224)).passes.size

    monkeypatch.setattr("xaikit.model.batching.MEMORY", 100_000_000)
    assert size(4) > size(16) > size(512) == 1
