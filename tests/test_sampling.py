"""The methods that come from Captum: LIME, Kernel SHAP, Gradient SHAP and infidelity."""

import subprocess
import sys
from itertools import permutations

import pytest
import torch
from captum import attr, metrics
from captum._utils.models.linear_model import SkLearnLinearRegression
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, linear, plain, random, seeded
from xaikit.core.randomness import generators, global_seed
from xaikit.explainers.sampling import _seed_for, superpixels

FITS = ["lime", "kernel_shap"]
SHAPES = [(3, 12, 12), (1, 10, 24), (4, 16, 9), (1, 1, 1), (5,), (1,)]
IMAGE = random(1, 3, 16, 16)


def sums(attribution, numbers):
    """The attribution of one image, added up in each superpixel."""
    return torch.stack([attribution[numbers == n].sum() for n in numbers.unique()])


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fit_recovers_a_linear_model(name, shape, dtype):
    weights, x = random(*shape) - 0.3, random(1, *shape, seed=1).to(dtype)
    net = linear(weights, bias=2.0).to(dtype)
    found = xk.explain(net, x, name, target=0, segments=6, draws=40, baseline=0.25).attribution[0]

    numbers, terms = superpixels(x[0], 6), weights * (x[0] - 0.25)
    terms = terms.sum(0, keepdim=True) if len(shape) == 3 else terms
    shares = sums(terms, numbers) / numbers.flatten().bincount()
    assert found.dtype == dtype and gap(found, shares[numbers]) < 1e-4


def test_kernel_shap_approaches_the_exact_shapley_values():
    net = seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    x, exact = torch.tensor([[3.0, -2, 4, 1]]), torch.zeros(1, 4)
    for order in permutations(range(4)):
        shown = torch.zeros_like(x)
        for feature in order:
            before = net(shown)[0, 0].item()
            shown[0, feature] = x[0, feature]
            exact[0, feature] += (net(shown)[0, 0].item() - before) / 24
    assert gap(xk.explain(net, x, "kernel_shap", target=0, draws=3000).attribution, exact) < 0.03


@pytest.mark.parametrize("baseline", ["black", "blur"])
def test_kernel_shap_is_complete(baseline, shapes_model, shapes):
    verdicts = xk.check_axioms(
        shapes_model, shapes, "kernel_shap(segments=9, draws=30)", "completeness", baseline=baseline
    )
    assert len(verdicts.trials) and verdicts.trials.gap.max() < 1e-4


@pytest.mark.parametrize("name", FITS)
def test_a_fit_agrees_with_captum_on_the_pixels(name):
    def similarity(image, perturbed, switches, **_):
        cosine = switches.float().mean().sqrt()
        return torch.exp(-((1 - cosine) ** 2) / (2 * 0.25**2))

    net, numbers = plain(), superpixels(IMAGE[0], 9)
    lime = attr.Lime(net, SkLearnLinearRegression(), similarity)
    method = lime if name == "lime" else attr.KernelShap(net)
    with global_seed(_seed_for(IMAGE[0], 3)):
        theirs = method.attribute(
            IMAGE, target=1, feature_mask=numbers[None], n_samples=60, return_input_shape=False
        )
    ours = xk.explain(net, IMAGE, name, target=1, segments=9, draws=60, seed=3).attribution
    assert gap(sums(ours[0], numbers), theirs[0]) < 1e-3


@pytest.mark.parametrize("name", FITS)
def test_a_fit_needs_no_gradient_and_has_no_scale_of_its_own(name):
    net = plain(bias=False)
    faint = Net(lambda self, x: 1e-6 * self.net(x).detach(), net=net)
    a, b = (xk.explain(n, IMAGE, name, target=0, draws=5).attribution for n in (net, faint))
    assert gap(1e6 * b, a) < 1e-3


@pytest.mark.parametrize("name", FITS)
def test_a_fit_gives_nothing_where_the_image_is_the_baseline(name):
    explanation = xk.explain(plain(), 0 * IMAGE, name, target=0, segments=4, draws=20)
    assert not explanation.attribution.any()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_noisy_image_keeps_its_superpixels(channels):
    assert 25 <= len(superpixels(random(channels, 64, 96), 36).unique()) <= 45


def test_gradient_shap_agrees_with_captum():
    net, start = plain(nn.Tanh), torch.full_like(IMAGE, 0.5)
    with global_seed(_seed_for(IMAGE[0], 0)):
        theirs = attr.GradientShap(net).attribute(IMAGE, start, 32, 0.1, target=2)
    ours = xk.explain(net, IMAGE, "gradient_shap", target=2, baseline=0.5, batch_size=5)
    assert gap(ours.attribution, theirs) < 1e-4


@pytest.mark.parametrize("shape", SHAPES)
def test_gradient_shap_on_a_linear_model(shape):
    weights, x = random(*shape) - 0.3, random(2, *shape, seed=1).double()
    net = linear(weights).double()
    found = xk.explain(net, x, "gradient_shap", target=0, draws=40, noise=0, baseline=0.25)
    assert gap(found.attribution, weights * (x - 0.25)) < 1e-12


@pytest.mark.parametrize("name", [*FITS, "gradient_shap"])
def test_the_seed_matters_and_the_batch_size_does_not(name):
    def explain(**settings):
        return xk.explain(plain(), IMAGE, name, target=0, draws=70, **settings).attribution

    assert gap(explain(batch_size=7), explain()) < 1e-4 < gap(explain(seed=1), explain())


def test_infidelity_by_hand():
    # Removing a feature lowers the logit by 3 or by 1, and the relevance claims 1 for both. The
    # best factor is then the mean fall, which leaves the falls' variance.
    x = torch.ones(1, 2)
    first = (generators(x, 0)[0].integers(2, size=100) == 0).mean()
    explanation = xk.explain(linear([3.0, 1.0]), x, "uniform", target=0)
    score = xk.score(explanation, "infidelity", draws=100)
    assert score.item() == pytest.approx(4 * first * (1 - first))


@pytest.mark.parametrize("shape", SHAPES)
def test_infidelity_is_zero_for_a_linear_models_true_attribution(shape):
    net, x = linear(random(*shape) - 0.3), random(2, *shape, seed=1)
    explanation = xk.explain(net, x, "integrated_gradients", target=0)
    assert xk.score(explanation, "infidelity", fill="black").max() < 1e-10


def test_infidelity_agrees_with_captum_at_any_scale_and_channel_count():
    net, corners = plain(), generators(IMAGE, 0)[0]
    attribution = xk.explain(net, IMAGE, "input_x_gradient", target=1).attribution

    def perturb(images):
        removed = torch.zeros_like(images)
        for mask, (y, x) in zip(removed, corners.integers(13, size=(50, 2)), strict=True):
            mask[:, y : y + 4, x : x + 4] = 1
        return removed, images.lerp(IMAGE.mean((2, 3), keepdim=True), removed)

    theirs = metrics.infidelity(
        net, perturb, IMAGE, attribution, target=1, n_perturb_samples=50, normalize=True
    )
    for same in (attribution, 1e-25 * attribution, 1e25 * attribution.sum(1, keepdim=True)):
        ours = xk.score(xk.explain(net, IMAGE, same, target=1), "infidelity")
        assert gap(ours, theirs) < 1e-3


def test_infidelity_refuses_a_square_that_does_not_fit():
    with pytest.raises(xk.XaikitError, match="patch <= 16"):
        xk.score(xk.explain(plain(), IMAGE, "saliency"), "infidelity", patch=17)


@pytest.mark.slow
def test_captum_is_imported_only_when_needed_and_scikit_learn_never():
    code = """
import sys, xaikit as xk
model, samples = xk.load_model("shapes"), xk.make_shapes(1)
xk.evaluate(model, samples, "saliency", "relevance_gain")
assert not {"captum", "skimage"} & set(sys.modules)
xk.evaluate(model, samples, ["lime", "kernel_shap", "gradient_shap"], "infidelity")
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
