"""What can be checked of a GPU's path without one."""

import math
import subprocess
import sys
from functools import partial
from random import Random

import pytest
import torch

import xaikit as xk
from tests.nets import random, smooth
from xaikit.core.isolation import standard_modes
from xaikit.core.precision import callers_precision
from xaikit.core.randomness import row_sums
from xaikit.model import working
from xaikit.model.cache import prepare
from xaikit.model.large_jobs import is_as_exact

# Captum does these methods' arithmetic on the host, one image at a time.
BY_CAPTUM = ("lime", "kernel_shap", "gradient_shap", "infidelity")


def test_on_a_pretend_gpu():
    code = "from tests.test_devices import check_on_a_pretend_gpu; check_on_a_pretend_gpu()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def check_on_a_pretend_gpu():
    """Every method gives the CPU's scores. The host waits no more often for more images, and
    fetches neither images nor weights."""
    from tests.nets import plain, suited
    from tests.pretend_gpu import DEVICE, Pretending, fetched
    from tests.test_contracts import quick
    from xaikit.evaluation.registry import EXPLAINERS, METRICS

    images = random(6, 3, 16, 16)
    samples, options = xk.Samples(images, 0, images[:, 0] > 0.5), {"controls": False}
    here = {net: xk.wrap_model(suited(net, plain()), device="cpu") for net in ("", "attention")}
    with Pretending():
        there = {net: xk.wrap_model(suited(net, plain()), device=str(DEVICE)) for net in here}
        for name in [*EXPLAINERS, *METRICS]:
            method = name if name == "occlusion" else quick(name)
            net = "attention" if "attention" in name else ""
            job = (method, "sparseness") if name in EXPLAINERS else ("saliency", method)
            expected = xk.evaluate(here[net], samples, *job, **options)["value"].tolist()
            waits = []
            for count in (2, 2, 6):  # the first sets the model up
                fetched.clear()
                scores = xk.evaluate(there[net], samples[:count], *job, **options)["value"]
                waits.append(len(fetched))
            assert scores.tolist() == pytest.approx(expected, abs=1e-4), name
            if name not in BY_CAPTUM:
                assert waits[2] == waits[1] and sum(fetched) < images[0].nbytes, name

        model = xk.wrap_model(plain().to(DEVICE), device=str(DEVICE))
        before = xk.explain(model, samples, "saliency").attribution
        fetched.clear()
        prepare(model, (3, 16, 16))
        assert fetched == [8]  # one sum, and none of the weights
        model.net[-1].weight.data.mul_(2)
        assert torch.allclose(xk.explain(model, samples, "saliency").attribution, 2 * before)


def test_a_change_to_any_number_changes_the_devices_checksum():
    tensors = [random(70, 90), torch.arange(3), random(5).half(), torch.tensor([True])]
    for seed in range(40):
        changed = [tensor.clone() for tensor in tensors]
        values = changed[seed % 3].view(-1)
        i, j = Random(seed).sample(range(len(values)), 2)
        if seed % 2:
            values[[i, j]] = values[[j, i]]
        else:
            values[[i, j]] = -values[[i, j]]
        assert not torch.equal(row_sums(changed), row_sums(tensors))


def test_the_callers_precision_holds_only_where_it_is_asked_for(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with standard_modes(), standard_modes():
        with callers_precision():
            assert matmul.fp32_precision == "tf32" and torch.backends.cudnn.deterministic
        assert matmul.fp32_precision != "tf32"
    assert matmul.fp32_precision == "tf32"


@pytest.fixture
def in_a_large_job(monkeypatch):
    """A smooth network and its working copy, for which the CPU counts as a GPU in a large job."""
    monkeypatch.setattr(working, "is_large_job", lambda images: True)
    net = smooth(width=8, classes=4).eval()
    model = prepare(xk.wrap_model(net, device="cpu"), (3, 12, 12))
    model.expect(math.inf)
    return net, model


def errors(net, model, images):
    """The relative errors of the working copy's logits and gradient."""
    x = images.clone().requires_grad_()
    logits = net(x)
    exact = logits.detach(), torch.autograd.grad(logits[:, 0].sum(), x)[0]
    found = model.logits(images), model.gradient(images, torch.tensor(0))
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)]


def test_float16_does_not_stand_in_for_full_float32(in_a_large_job):
    assert max(errors(*in_a_large_job, random(4, 3, 12, 12))) < 1e-5


def test_float16_keeps_three_digits_and_yields_to_images_that_overflow_it(
    in_a_large_job, monkeypatch
):
    monkeypatch.setattr(working, "is_as_exact", lambda compute: True)
    images = random(4, 3, 12, 12)
    assert all(1e-5 < error < 2e-3 for error in errors(*in_a_large_job, images))
    assert max(errors(*in_a_large_job, 1e6 * images)) < 1e-5


@pytest.mark.parametrize(("error", "verdict"), [(1.5, True), (2.5, False), (math.nan, False)])
def test_float16_may_err_twice_as_much_as_tf32(error, verdict, monkeypatch):
    def compute(in_float16):
        return torch.tensor(error if in_float16 else float(torch.backends.cudnn.allow_tf32))

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert is_as_exact(compute) == verdict
