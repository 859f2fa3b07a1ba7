import math
from itertools import permutations

import numpy as np
import pytest
import quantus
import torch
from pytorch_grad_cam.metrics.road import NoisyLinearImputer
from scipy import ndimage, stats
from scipy.ndimage import gaussian_filter
from scipy.stats import rankdata
from skimage.metrics import structural_similarity
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, linear, random, seeded
from xaikit.core.maps import mean_ranks, ranking
from xaikit.core.randomness import noise_like
from xaikit.evaluation.registry import METRICS
from xaikit.imputation import impute
from xaikit.metrics.removal import curve
from xaikit.metrics.stability import ssim
from xaikit.model.fills import blur

LOCALIZATION = [name for name, method in METRICS.items() if method.family == "localization"]
QUIET = {"disable_warnings": True, "normalise": False}
WEIGHTS = torch.tensor([[[4.0, 2.0], [1.0, -3.0]]])
ONES = torch.ones(1, 1, 2, 2)


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def on_paper(metric, heatmap=WEIGHTS, image=ONES, **settings):
    """A score on four pixels, for the model whose probability is sigmoid(WEIGHTS . x)."""
    explanation = xk.explain(linear(WEIGHTS), image, lambda *_: heatmap, target=0)
    return xk.score(explanation, metric, **settings).item()


def test_localization_by_hand():
    heatmap = torch.tensor([[1.0, 0.6, 0.5], [0.7, 0.2, 0.0]])
    mask = torch.tensor([[0, 1, 1], [0, 1, 1]]).bool()
    scores = [getattr(xk.metrics, name)(heatmap, mask).item() for name in LOCALIZATION]
    assert scores == pytest.approx([1.3 / 3, 1 / 6, 1 / 4, 1 / 3, 0, 2 / 4])


@pytest.mark.parametrize("name", LOCALIZATION)
def test_ties_score_the_same_wherever_the_box_lies(name):
    masks = torch.zeros(3, 6, 6, dtype=torch.bool)
    masks[0, :3, :3] = masks[1, 3:, 3:] = masks[2, 1:4, 2:5] = True
    expected = 1 if name == "iob" else 0.25
    assert getattr(xk.metrics, name)(torch.ones(3, 6, 6), masks).tolist() == [expected] * 3


def test_ties_give_the_mean_over_their_orders():
    heatmap, mask = (4 * random(5, 5)).floor() / 3, random(5, 5, seed=1) > 0.6
    broken = heatmap + 0.01 * random(4000, 5, 5, seed=2)
    for metric in (xk.metrics.rank_accuracy, xk.metrics.pointing_game):
        assert abs(metric(heatmap, mask) - metric(broken, mask).mean()) < 0.02


@pytest.mark.parametrize("name", LOCALIZATION)
def test_localization_is_bounded_and_blind_to_scale_sign_and_mirroring(name, shapes_model):
    images, masks = random(20, 3, 8, 8), random(20, 8, 8, seed=1) > 0.7
    signed = random(20, 3, 8, 8, seed=2) - 0.6

    def scores(attribution, masks, **options):
        samples = xk.Samples(images, masks=masks)
        return xk.score(xk.explain(shapes_model, samples, attribution), name, **options)

    values = scores(signed, masks)
    assert 0 <= values.min() <= values.max() <= 1
    assert gap(scores(-8 * signed.flip(3), masks.flip(2)), values) < 1e-6
    assert scores(signed, 0 * masks).isnan().all()
    assert scores(-signed.abs(), masks, sign="positive").isnan().all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("pixel_energy", quantus.RelevanceMassAccuracy),
        ("rank_accuracy", quantus.RelevanceRankAccuracy),
        ("pointing_game", quantus.PointingGame),
        ("sparseness", quantus.Sparseness),
    ],
)
def test_model_free_metrics_agree_with_quantus(name, kind, shapes_model, shapes):
    e = xk.explain(shapes_model, shapes, "saliency")
    heatmaps, masks = e.heatmap()[:, None].numpy(), e.masks[:, None].float().numpy()
    theirs = kind(**QUIET)(shapes_model, e.images.numpy(), e.target.numpy(), heatmaps, masks)
    assert xk.score(e, name).tolist() == pytest.approx(list(map(float, theirs)), abs=1e-4)


def test_sparseness_by_hand():
    heatmaps = torch.tensor([[1.0, 1, 1, 1], [0, 0, 1, 0], [1, 0, 0.5, 0.5]]).view(3, 2, 2)
    assert xk.metrics.sparseness(heatmaps).tolist() == [0, 0.75, 0.375]


def test_drop_and_increase_by_hand():
    heatmap = torch.tensor([[[0.5, 0.0], [1.0, 0.5]]])
    y = sigmoid(4)
    assert on_paper("average_drop", heatmap) == pytest.approx(100 * (1 - sigmoid(1.5) / y))
    drop = on_paper("average_drop", heatmap, complement=True)
    assert drop == pytest.approx(100 * (1 - sigmoid(2.5) / y), abs=1e-4)
    assert on_paper("increase_in_confidence", heatmap) == 0
    helpful = torch.tensor([[[1.0, 1.0], [1.0, 0.0]]])
    assert (on_paper("average_drop", helpful), on_paper("increase_in_confidence", helpful)) == (
        0,
        1,
    )


def test_adcc_by_hand():
    heatmap = torch.tensor([[[0.5, 0.0], [1.0, 0.5]]])  # the same for E, so coherency is 1
    assert on_paper("adcc", heatmap) == pytest.approx(3 / (1 + 2 + sigmoid(4) / sigmoid(1.5)))
    assert on_paper("adcc", ONES) == 0


@pytest.mark.parametrize("fill", ["black", "mean", "blur"])
def test_a_blank_sheet_changes_exactly_nothing(fill, resnet18):
    metrics = ["average_drop", "increase_in_confidence"]
    scores = xk.evaluate(resnet18, xk.load_samples()[:5], "uniform", metrics, fill=fill)
    assert (scores.query("explainer == 'uniform'").value == 0).all()


def test_fills(resnet18):
    e = xk.explain(resnet18, xk.load_samples()[:1])
    faded = resnet18.normalize(e.explanation_map("mean"))
    assert gap(faded, e.heatmap() * resnet18.normalize(e.images)) < 1e-5
    expected = ndimage.gaussian_filter(e.images, (0, 0, 10, 10))
    assert gap(blur(e.images)[..., 40:-40, 40:-40], expected[..., 40:-40, 40:-40]) < 1e-3
    both = e.explanation_map("blur") + e.explanation_map("blur", complement=True)
    assert gap(both, e.images + blur(e.images)) < 1e-6


def test_deletion_insertion_and_regions_by_hand():
    def area(logits):
        return np.trapezoid(list(map(sigmoid, logits)), dx=0.25)

    assert on_paper("deletion", steps=4) == pytest.approx(area([4, 0, -2, -3, 0]))
    assert on_paper("insertion", steps=99) == pytest.approx(area([0, 4, 6, 7, 4]))
    falls = [sigmoid(4) - sigmoid(z) for z in (0, -2, -3)]
    assert on_paper("region_perturbation", patches=3, fill="black") == pytest.approx(np.mean(falls))


def test_relevance_gain_by_hand():
    inserted, deleted = map(sigmoid, [4, 6, 7]), map(sigmoid, [0, -2, -3])  # the ends cancel
    expected = (sum(inserted) - sum(deleted)) / 4
    assert on_paper("relevance_gain", fill="black") == pytest.approx(expected)
    assert on_paper("relevance_gain", -WEIGHTS, fill="black") == pytest.approx(-expected)


@pytest.mark.parametrize("shape", [(3, 5, 7), (11,)])
@pytest.mark.parametrize("steps", [1, 3, 8, 500])
def test_relevance_gain_is_insertion_less_deletion(shape, steps):
    e = xk.explain(linear(random(*shape) - 0.5), random(3, *shape, seed=1), "saliency", target=0)
    inserted, deleted = (
        xk.score(e, x, steps=steps, fill="mean") for x in ("insertion", "deletion")
    )
    gain = xk.score(e, "relevance_gain", steps=steps)
    assert gain.tolist() == pytest.approx((inserted - deleted).tolist(), abs=1e-6)


@pytest.mark.parametrize("fill", ["black", "mean", "blur"])
def test_relevance_gain_averages_zero_over_all_orders(fill):
    orders = torch.tensor(list(permutations([1.0, 2, 3, 4]))).view(24, 1, 2, 2)
    images = random(1, 1, 2, 2).repeat(24, 1, 1, 1)
    e = xk.explain(linear(WEIGHTS), images, orders, target=0)
    assert xk.score(e, "relevance_gain", fill=fill).mean().item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("steps", [1, 4, 13, 500])
def test_deletion_takes_whole_pixels_and_ends_at_the_baseline(steps):
    def counter(self, x):
        return torch.stack([(x.amax(1) == 0).sum((1, 2)) / 35, 0 * x.sum((1, 2, 3))], dim=1)

    e = xk.explain(Net(counter), 0.1 + 0.9 * random(1, 3, 5, 7), "uniform", target=0)
    shares, curves = curve(e.model, e.images, e.target, e.relevance(), steps)
    assert (shares[0], shares[-1], len(shares)) == (0, 1, min(steps, 35) + 1)
    assert gap(curves[0].logit(), shares) < 1e-5


def test_deletion_breaks_ties_without_favouring_a_corner():
    scores = []
    for corner in (slice(0, 4), slice(12, 16)):
        weights = torch.zeros(1, 16, 16)
        weights[0, corner, corner] = 0.5
        images = 0.9 + 0.1 * random(100, 1, 16, 16)
        explanation = xk.explain(linear(weights, -4.0), images, "uniform", target=0)
        scores.append(xk.score(explanation, "deletion").mean().item())
    assert scores[0] == pytest.approx(scores[1], abs=0.04)


def test_region_perturbation_agrees_with_quantus(shapes_model, shapes):
    e = xk.explain(shapes_model, shapes, "input_x_gradient")
    metric = quantus.RegionPerturbation(8, regions_evaluation=9, perturb_baseline=0.0, **QUIET)
    arrays = (e.images.numpy(), e.target.numpy(), e.relevance()[:, None].numpy())
    theirs = np.mean(metric(shapes_model, *arrays, softmax=True, device="cpu"), axis=1)
    assert gap(xk.score(e, "region_perturbation", patches=9, patch=8, fill="black"), theirs) < 1e-4


def test_road_by_hand():
    # The top-left pixel becomes (2 * 0.5 + 2 * 0.25 + 1 * 0) / 5.
    image = torch.tensor([[[[1.0, 0.5], [0.25, 0.0]]]])
    expected = sigmoid(5.25) - sigmoid(4 * 0.3 + 1.25)
    assert on_paper("road", image=image, shares=[0.25], noise=0) == pytest.approx(
        expected, abs=1e-6
    )


def test_imputation_agrees_with_the_grad_cam_package():
    image, hole = random(3, 12, 12), random(12, 12, seed=1) > 0.4
    hole[[0, -1]] = hole[:, [0, -1]] = False  # there, neighbours wrap round to the next row
    assert gap(impute(image, hole), NoisyLinearImputer(noise=0)(image, ~hole)) < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_imputation_solves_its_equations(seed):
    """Against a direct solver, on blobs and on speckle, at odd sizes and on single rows."""
    rng = np.random.default_rng(seed)
    height, width = (1, 37) if seed == 0 else rng.integers(2, 45, size=2).tolist()
    depth = gaussian_filter(rng.random((height, width)), rng.choice([0, 1, 6]))
    hole = depth > np.quantile(depth, rng.choice([0.01, 0.3, 0.8]))
    image = random(3, height, width, seed=seed).double()

    rows, columns = (2 * np.eye(n) + np.eye(n, k=1) + np.eye(n, k=-1) for n in (height, width))
    weights, missing = np.kron(rows, columns), hole.ravel()
    equations, pixels = (np.diag(weights.sum(1)) - weights)[missing], image.flatten(1).T.numpy()
    expected = pixels.copy()
    known = -equations[:, ~missing] @ pixels[~missing]
    expected[missing] = np.linalg.solve(equations[:, missing], known)
    for given, tolerance in ((image.float(), 1e-3), (image.float(), 1e-5), (image, 1e-9)):
        found = impute(given, torch.from_numpy(hole), tolerance)
        assert gap(found.flatten(1).T, expected) < 3 * tolerance
        assert torch.equal(found[:, ~hole], given[:, ~hole])


def test_imputation_ignores_what_the_hole_held_and_the_rest_of_the_batch():
    images, holes = random(7, 3, 200, 200), random(7, 200, 200, seed=1) > random(7, 1, 1)
    holes[0], images[1] = False, 0.25
    found = impute(images, holes, 1e-3)
    assert torch.equal(found, impute(images * ~holes[:, None], holes, 1e-3))
    assert (
        gap(found, torch.stack([impute(*x, 1e-3) for x in zip(images, holes, strict=True)])) < 1e-5
    )
    assert torch.equal(found[:2], images[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ranks_agree_with_scipy_and_ties_follow_the_random_control(dtype):
    images = random(4, 1, 30, 30)
    values = ((4 * random(4, 30, 30, seed=1) - 2).round() * 1e-30 ** random(4, 1, 1)).to(dtype)
    rows = values.flatten(1)
    assert np.array_equal(mean_ranks(rows) + 1, rankdata(rows, axis=1))

    noise = xk.explain(linear(torch.ones(1, 30, 30)), images, "random", seed=3).attribution
    order = np.lexsort([-noise.flatten(1).numpy(), -rows.numpy()])
    assert np.array_equal(ranking(values, images, seed=3).flatten(1), order.argsort())


def test_noise_has_the_right_moments_and_is_each_images_own():
    images = random(3, 3, 20, 20)
    for kind, variance in (("normal", 1), ("uniform", 1 / 3)):
        draws = torch.stack(list(noise_like(images, kind, 50, seed=0)))
        assert abs(draws.mean()) < 0.01 and draws.var() == pytest.approx(variance, rel=0.02)
        between = torch.corrcoef(draws.flatten(0, 1).flatten(1)) - torch.eye(150)
        assert between.abs().max() < 5 / 1200**0.5
        assert torch.equal(draws[:, 2], torch.cat(list(noise_like(images[2:], kind, 50, seed=0))))


def test_faithfulness_correlation_is_one_for_a_linear_models_true_attribution():
    net, images = linear(random(1, 8, 8) - 0.5), random(2, 1, 8, 8, seed=1)
    e = xk.explain(net, images, "input_x_gradient", target=0)
    metric = quantus.FaithfulnessCorrelation(
        nr_runs=20, subset_size=6, perturb_baseline=0.0, return_aggregate=False, **QUIET
    )
    theirs = metric(
        net.eval(), images.numpy(), e.target.numpy(), e.attribution.numpy(), device="cpu"
    )
    assert xk.score(e, "faithfulness_correlation").tolist() == pytest.approx(theirs, abs=1e-4)
    assert theirs == pytest.approx([1, 1], abs=1e-4)
    for attribution, expected in ((-e.attribution, -1), (0 * images + 0.3, math.nan)):
        scores = xk.score(
            xk.explain(net, images, attribution, target=0), "faithfulness_correlation"
        )
        assert scores.tolist() == pytest.approx([expected] * 2, abs=1e-5, nan_ok=True)


def test_sensitivity_by_hand_and_by_quantus():
    # If the attribution is the image, the change is the noise: its size is radius / sqrt(3).
    net, images = linear(torch.ones(1, 100, 100)).eval(), 0.49 + random(1, 1, 100, 100) / 50
    e = xk.explain(net, images, lambda model, images, target: images)
    mean, largest = (xk.score(e, f"{k}_sensitivity", radius=0.1).item() for k in ("average", "max"))
    assert mean == pytest.approx(0.1 / 3**0.5 / 0.5, rel=0.01) and mean < largest < 1.02 * mean
    for ours, kind in ((mean, quantus.AvgSensitivity), (largest, quantus.MaxSensitivity)):
        theirs = kind(nr_samples=10, lower_bound=0.1, **QUIET)(
            net,
            images.numpy(),
            np.array([0]),
            explain_func=lambda inputs, **_: inputs,
            device="cpu",
        )
        assert ours == pytest.approx(theirs[0], rel=0.02)
    assert on_paper("max_sensitivity") == 0


def test_class_correlation_sees_signs():
    """Two classes with opposite weights have the same heatmap, and opposite relevance."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    net[1].weight.data = torch.stack([random(64) - 0.5, 0.5 - random(64)])
    found = xk.explain(net, random(1, 1, 8, 8), "saliency")
    assert xk.score(found, "class_correlation").item() == pytest.approx(-1)
    assert xk.score(found, "random_logit").item() == pytest.approx(1)
    edges = xk.explain(net, random(1, 1, 8, 8), "edges")
    assert xk.score(edges, "class_correlation").item() == pytest.approx(1)


def test_random_logit_compares_with_another_class():
    net, images = (
        seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(144, 2))),
        random(1, 1, 12, 12),
    )
    a, b = (xk.explain(net, images, "saliency", target=target) for target in (0, 1))
    expected = structural_similarity(a.heatmap()[0].numpy(), b.heatmap()[0].numpy(), data_range=1)
    assert xk.score(a, "random_logit").item() == pytest.approx(expected, abs=1e-5)
    assert xk.score(xk.explain(net, images, "edges"), "random_logit").item() == pytest.approx(1)
    flat = ssim(torch.ones(1, 7, 7), torch.full((1, 7, 7), 0.5))
    assert flat.item() == pytest.approx(1.0001 / 1.2501)


def test_parameter_randomization(shapes_model, shapes):
    seen = []

    def weights(model, images, target):
        seen.append(model.net[1].weight[0].detach().cpu().view(1, 12, 12))
        return seen[-1]

    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(144, 1)))
    value = xk.score(xk.explain(net, random(1, 1, 12, 12), weights), "parameter_randomization")
    before, after = (w.flatten() for w in seen)
    assert torch.equal(before.sort().values, after.sort().values)
    assert value.item() == pytest.approx(stats.spearmanr(before.abs(), after.abs())[0])
    assert abs(value) < 0.25
    blind = xk.score(xk.explain(shapes_model, shapes, "edges"), "parameter_randomization")
    assert blind.tolist() == pytest.approx([1] * 4)
