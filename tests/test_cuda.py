"""What only a real CUDA device can show."""

import math

import pytest
import torch
from torch import nn

import xaikit as xk
from tests.nets import Net, random, seeded, smooth
from xaikit.model.cache import prepare
from xaikit.model.large_jobs import LARGE, job_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_tf32 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs TF32"
)
IMAGES = random(LARGE, 3, 32, 32)


def wide():
    """Enough channels for TF32."""
    return smooth(width=64, classes=10)


def error(found, exact):
    return float((found.cpu() - exact).norm() / exact.norm())


def saliency(net, count, device):
    return xk.explain(xk.wrap_model(net, device=device), IMAGES[:count], "saliency", 0).attribution


@needs_tf32
def test_only_a_large_job_follows_the_tf32_setting(monkeypatch):
    net = wide()
    exact = saliency(net, 64, "cpu")
    assert 1e-5 < error(saliency(net, LARGE, "cuda")[:64], exact) < 2e-3
    assert error(saliency(net, 64, "cuda"), exact) < 1e-5  # also after a large one
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert error(saliency(net, LARGE, "cuda")[:64], exact) < 1e-5


@needs_tf32
def test_float16_yields_to_images_that_overflow_it():
    net = wide()
    model = prepare(xk.wrap_model(net), (3, 32, 32))
    model.expect(math.inf)
    huge = 1e6 * IMAGES[:8]
    assert not model.one_pass(huge.cuda(), in_float16=True).isfinite().all()
    model._suits_float16 = lambda *_: True
    with job_of(LARGE), torch.no_grad():
        assert error(model.logits(huge.cuda()), net(huge)) < 2e-3


@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_a_model_beyond_float16s_range_keeps_its_accuracy(factor):
    def flow(self, x):
        return self.rest(self.second(factor * self.first(x)) / factor)

    parts = wide()
    second = seeded(lambda: nn.Conv2d(64, 64, 1, bias=False))
    net = Net(flow, first=parts[:3], second=second, rest=parts[3:]).eval()
    exact = saliency(net, 64, "cpu")
    prepare(xk.wrap_model(net, device="cuda"), (3, 32, 32)).expect(math.inf)
    assert error(saliency(net, LARGE, "cuda")[:64], exact) < 2e-3


@pytest.mark.parametrize("count", [2, 64])
@pytest.mark.parametrize("name", ["integrated_gradients", "smoothgrad", "occlusion"])
def test_a_job_gives_the_same_bits_twice(resnet18, name, count):
    first, second = (xk.explain(resnet18, IMAGES[:count], name, 0).attribution for _ in range(2))
    assert torch.equal(first, second)


def test_the_device_holds_only_part_of_a_long_job():
    model = xk.wrap_model(wide())
    peaks = []
    for count in (100, 100, 400):  # the first sets the model up
        torch.cuda.reset_peak_memory_stats()
        xk.explain(model, IMAGES[:count], "saliency", batch_size=10)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] - peaks[1] < IMAGES[:100].nbytes
