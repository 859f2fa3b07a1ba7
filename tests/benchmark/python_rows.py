"""Every explainer, metric and axiom through the Python interface, and what peers do instead."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytorch_grad_cam
import quantus
import torch
import torchvision
from captum import attr
from captum._utils.models.linear_model import SkLearnLinearRegression
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirstAverage
from pytorch_grad_cam.utils import model_targets
from torch import nn
from torchcam.metrics import ClassificationMetric, DeletionInsertionMetric

import xaikit as xk
from tests.benchmark.timing import Row
from tests.peers import zennit_relevance
from xaikit.axioms import AXIOMS
from xaikit.core.isolation import private_copy
from xaikit.core.randomness import global_seed
from xaikit.evaluation.registry import EXPLAINERS, METRICS
from xaikit.explainers.sampling import _seed_for, superpixels
from xaikit.model.cache import prepare

QUIET = {"disable_warnings": True, "normalise": False}
FAMILIES = ["excitation_backprop", "lrp_alpha2_beta1", "lrp_epsilon_plus"]


class Setting:
    """One model and its images, in the kit's form and in the form that peers take."""

    def __init__(self, name, samples):
        self.name, self.model = name, xk.load_model(name)
        self.canonized = xk.canonize(self.model)
        blob = xk.explain(self.model, samples, "center")
        self.images, self.target, self.masks = blob.images, blob.target, blob.masks
        self.samples = xk.Samples(self.images, self.target, self.masks)
        self.side = self.images.shape[-1]
        for model in (self.model, self.canonized):  # a row's few images stand for a large job
            prepare(model).expect(math.inf)
        self.batch = prepare(self.model).passes.size  # the fastest batch size for the peers too

        self.net = private_copy(self.model.net)
        if name != "shapes":  # Zennit knows torchvision's classes, not timm's
            self.net = torchvision.models.get_model(name).eval()
            self.net.load_state_dict(self.model.net.state_dict())
        self.net.requires_grad_(False)
        scale = torchvision.transforms.Normalize(self.model.mean, self.model.std)
        self.whole = nn.Sequential(scale, self.net).eval()
        self.hookable = nn.Sequential(scale, private_copy(self.model.net)).eval()
        self.layer = self.hookable[1].get_submodule(
            xk.explain(self.model, samples[0]).settings["layer"]
        )

    def batches(self, count, *more):
        parts = (t[:count].split(self.batch) for t in (self.images, self.target, *more))
        return zip(*parts, strict=True)

    def explain(self, name, count):
        return xk.explain(self.model, self.samples[:count], name)

    def evaluate(self, explainers, metrics, count, model=None):
        options = {"controls": False, "progress": False}
        scores = xk.evaluate(
            model or self.model, self.samples[:count], explainers, metrics, **options
        )
        return scores.value.to_numpy(copy=True).reshape(count, -1)

    def zennit(self, name, images, target, canonized=False):
        inputs = self.model.normalize(images)
        return zennit_relevance(self.net, inputs, target, name, canonized, self.batch)

    def quantus(self, metric, heatmaps, **options):
        count = len(heatmaps)
        arrays = (
            self.images[:count],
            self.target[:count],
            heatmaps[:, None],
            self.masks[:count, None],
        )
        arrays = [array.numpy() for array in arrays]
        size = (
            self.batch
            if metric.evaluation_category.name not in ("LOCALISATION", "COMPLEXITY")
            else 64
        )
        return np.array(
            metric(self.whole, *arrays, batch_size=size, device="cpu", **options), float
        )


class GivenMaps:
    """Stands in for a TorchCAM extractor, so that both sides score the same heatmaps."""

    _hooks_off = staticmethod(nullcontext)

    def __init__(self, model):
        self.model, self.maps = model, None

    def __call__(self, *arguments, **options):
        return [self.maps]

    def fuse_cams(self, cams):
        return cams[0]


def explainer_rows(s):
    def captum(kind, net=s.whole, **options):
        def run(count):
            parts = [
                kind(net).attribute(x.clone(), target=t, **options).detach()
                for x, t in s.batches(count)
            ]
            return torch.cat(parts)

        return run

    def smoothgrad(count):
        tunnel = attr.NoiseTunnel(attr.Saliency(s.whole))
        options = {"nt_samples": 32, "nt_samples_batch_size": s.batch, "stdevs": 0.15, "abs": False}
        pairs = zip(s.images[:count].split(1), s.target.tolist(), strict=False)
        return torch.cat([tunnel.attribute(x, target=t, **options) for x, t in pairs])

    def one_by_one(kind, **options):
        pairs = list(zip(s.images.split(1), s.target.tolist(), strict=True))
        return lambda n: torch.cat(
            [kind(s.whole).attribute(x, target=t, **options) for x, t in pairs[:n]]
        )

    def grad_cam(count):
        maps = captum(partial(attr.LayerGradCam, layer=s.layer), s.hookable, relu_attributions=True)
        return attr.LayerAttribution.interpolate(maps(count), (s.side, s.side), "bilinear")

    def cam_package(kind):
        def run(count):
            with kind(s.hookable, [s.layer]) as cam:
                cam.batch_size = s.batch
                targets = partial(map, model_targets.ClassifierOutputTarget)
                return np.concatenate([cam(x, list(targets(t))) for x, t in s.batches(count)])

        return run

    def stretched(name, count):  # the grad-cam package subtracts the minimum
        heatmap = s.explain(name, count).heatmap()
        low = heatmap.amin((1, 2), keepdim=True)
        return (heatmap - low) / (1 - low)

    def zennit(name):
        return lambda count: s.zennit(name, s.images[:count], s.target[:count])

    def fit(method, draws):
        def explain(image, target):
            numbers = superpixels(image, 36)
            options = {"perturbations_per_eval": s.batch, "return_input_shape": False}
            with global_seed(_seed_for(image, 0)), torch.no_grad():
                weights = method.attribute(
                    image[None], 0, target, None, numbers[None], n_samples=draws, **options
                )
            return (weights[0] / numbers.flatten().bincount())[numbers]

        return lambda n: torch.stack(list(map(explain, s.images[:n], s.target.tolist())))

    def similarity(image, perturbed, switches, **_):
        cosine = switches.float().mean().sqrt()
        return torch.exp(-((1 - cosine) ** 2) / (2 * 0.25**2))

    def gradient_shap(count):
        def explain(x, target):
            with global_seed(_seed_for(x[0], 0)):
                return attr.GradientShap(s.whole).attribute(x, 0 * x, 32, 0.1, target)

        return torch.cat(list(map(explain, s.images[:count].split(1), s.target.tolist())))

    lime = attr.Lime(s.whole, SkLearnLinearRegression(), similarity)
    window, stride = s.side // 7, s.side // 14
    windows = len(range(0, s.side - window + stride, stride)) ** 2
    path = one_by_one(attr.IntegratedGradients, n_steps=32, internal_batch_size=s.batch)
    sizes = {"sliding_window_shapes": (3, window, window), "strides": (3, stride, stride)}
    occlusion = one_by_one(attr.Occlusion, perturbations_per_eval=s.batch, **sizes)
    # A ReLU that rounding flips moves a float32 gradient by far more than the rounding.
    flips = {"tolerance": 0.02}
    # grad-cam aligns the corners of Score-CAM's masks, and adds 1e-6 to Grad-CAM++'s denominator.
    cam = {"tolerance": None}
    rows = {
        "saliency": {
            "peer": "Captum",
            "theirs": captum(attr.Saliency, abs=False),
            "passes": 2,
            **flips,
        },
        "input_x_gradient": {
            "peer": "Captum",
            "theirs": captum(attr.InputXGradient),
            "passes": 2,
            **flips,
        },
        "integrated_gradients": {
            "peer": "Captum",
            "theirs": path,
            "target": 2,
            "passes": 64,
            **flips,
        },
        "smoothgrad": {
            "peer": "Captum",
            "theirs": smoothgrad,
            "target": 2,
            "passes": 64,
            "tolerance": None,
        },
        "deeplift": {
            "peer": "Captum",
            "theirs": captum(attr.DeepLift, s.hookable),
            "passes": 3,
            "tolerance": None,
        },
        "guided_backprop": {
            "peer": "Captum",
            "theirs": captum(attr.GuidedBackprop, s.hookable),
            "passes": 2,
            **flips,
        },
        "deconvolution": {
            "peer": "Captum",
            "theirs": captum(attr.Deconvolution, s.hookable),
            "passes": 2,
            **flips,
        },
        "grad_cam": {"peer": "Captum", "theirs": grad_cam, "passes": 1},
        "grad_cam_pp": {
            "peer": "grad-cam",
            "theirs": cam_package(pytorch_grad_cam.GradCAMPlusPlus),
            "passes": 1,
            **cam,
        },
        "score_cam": {"peer": "grad-cam", "theirs": cam_package(pytorch_grad_cam.ScoreCAM), **cam},
        "occlusion": {"peer": "Captum", "theirs": occlusion, "target": 2, "passes": windows + 1},
        "rise": {"passes": 1001},
        "excitation_backprop": {"target": 3, "passes": 3},
        "lrp_epsilon": {"passes": 2},
        "lrp_epsilon_plus": {"target": 3, "passes": 3},
        "lrp_alpha2_beta1": {"target": 4, "passes": 4},
        "lrp_gamma": {"target": 4, "passes": 4},
        "layer_relevance_sum": {"passes": 2},
        "layer_cam": {"peer": "grad-cam", "theirs": cam_package(pytorch_grad_cam.LayerCAM), **cam},
        "lime": {"peer": "Captum", "theirs": fit(lime, 300), "target": 1.3, "passes": 300},
        "kernel_shap": {
            "peer": "Captum",
            "theirs": fit(attr.KernelShap(s.whole), 500),
            "target": 1.3,
            "passes": 500,
            "tolerance": 0.02,  # Captum's fit meets the two ends less exactly
        },
        "gradient_shap": {
            "peer": "Captum",
            "theirs": gradient_shap,
            "target": 1.3,
            "passes": 64,
            **flips,
        },
    }
    for name, method in EXPLAINERS.items():
        if method.family == "attention":  # these models have none
            continue
        row = Row(name, lambda n, name=name: s.explain(name, n).attribution, **rows.get(name, {}))
        if row.peer == "grad-cam":
            row.ours = partial(stretched, name)
        if method.propagates:
            row.peer, row.theirs = "Zennit", zennit(name)
            # Epsilon and gamma magnify float32's rounding; tests compare them in float64. Zennit
            # crosses the functional ReLU and pool at the end of DenseNet by their gradient.
            comparable = name in FAMILIES and s.name != "densenet121"
            row.tolerance = 0.02 if comparable else None
        yield row


def metric_rows(s):
    fine = s.explain("input_x_gradient", len(s.samples))
    patch = s.side // 16

    def scored(metric, count):
        stored = {"stored": fine.attribution[:count]}
        return s.evaluate(stored, metric, count)

    def model_free(name, kind):
        parts = {}

        def ours(count):
            if count not in parts:
                parts[count] = s.explain(fine.attribution[:count], count)
            return xk.score(parts[count], name)

        heatmaps = fine.heatmap()
        theirs = kind and (lambda n: s.quantus(kind(**QUIET), heatmaps[:n]))
        return Row(name, ours, "Quantus" if kind else "", theirs, 20 if kind else None)

    yield model_free("pixel_energy", quantus.RelevanceMassAccuracy)
    yield model_free("pointing_game", quantus.PointingGame)
    yield model_free("rank_accuracy", quantus.RelevanceRankAccuracy)
    yield model_free("sparseness", quantus.Sparseness)
    yield from (model_free(name, None) for name in ("iou", "iob", "ior"))

    def torchcam(kind, keys, maps, count, **options):
        given = GivenMaps(s.whole)
        metric = kind(given, partial(torch.softmax, dim=-1), **options)
        for images, target, given.maps in s.batches(count, maps):
            metric.update(images, target.tolist())
        return [metric.summary()[key] for key in keys]

    areas, names = ["deletion_auc", "insertion_auc"], ["average_drop", "increase_in_confidence"]
    yield Row(
        "deletion and insertion",
        lambda n: scored(["deletion", "insertion"], n).mean(0),
        "TorchCAM",
        partial(torchcam, DeletionInsertionMetric, areas, fine.relevance(), batch_size=s.batch),
        target=2,
        passes=40,
        tolerance=0.02,  # TorchCAM rounds its steps up to whole pixels, and the kit down
    )
    yield Row(
        "average_drop and increase_in_confidence",
        lambda n: scored(names, n).mean(0) / [100, 1],
        "TorchCAM",
        partial(torchcam, ClassificationMetric, ["avg_drop", "conf_increase"], fine.heatmap()),
        passes=2,
    )
    yield Row("adcc, with Grad-CAM", partial(s.evaluate, "grad_cam", "adcc"), passes=4)

    regions = quantus.RegionPerturbation(
        patch, regions_evaluation=50, perturb_baseline=0.0, **QUIET
    )
    yield Row(
        "region_perturbation",
        partial(scored, "region_perturbation(fill='black')"),
        "Quantus",
        lambda n: s.quantus(regions, fine.relevance()[:n], softmax=True).mean(1, keepdims=True),
        target=2.5,
        passes=51,
    )

    def road(count):
        metric, relevance = ROADMostRelevantFirstAverage([20, 40, 60, 80]), fine.relevance()
        targets = partial(map, model_targets.ClassifierOutputSoftmaxTarget)
        parts = s.batches(count, relevance)
        return -np.concatenate(
            [metric(x, r.numpy(), list(targets(t)), s.whole) for x, t, r in parts]
        )

    ours = lambda n: scored("road", n)[:, 0]  # noqa: E731
    yield Row("road", ours, "grad-cam", road, target=8, passes=5, tolerance=None)

    def gradients(model, inputs, targets, **_):
        inputs, targets = torch.tensor(inputs).float(), torch.tensor(targets)
        return attr.Saliency(model).attribute(inputs, targets, abs=False).sum(1, True).numpy()

    subsets = {"nr_runs": 50, "subset_size": 3 * s.side**2 // 10, "return_aggregate": False}
    noise, classes = {"nr_samples": 10, "lower_bound": 0.05}, fine.model.labels.count
    for name, metric, passes in [
        ("faithfulness_correlation", quantus.FaithfulnessCorrelation(**subsets, **QUIET), 53),
        ("average_sensitivity", quantus.AvgSensitivity(**noise, **QUIET), 22),
        ("max_sensitivity", quantus.MaxSensitivity(**noise, **QUIET), 22),
        ("random_logit", quantus.RandomLogit(num_classes=classes, **QUIET), 4),
    ]:

        def theirs(count, metric=metric):
            maps = [gradients(s.whole, x.numpy(), t.numpy())[:, 0] for x, t in s.batches(count)]
            return s.quantus(metric, torch.tensor(np.concatenate(maps)), explain_func=gradients)

        ours = lambda n, name=name: s.evaluate("saliency", name, n)[:, 0]  # noqa: E731
        yield Row(f"{name}, with saliency", ours, "Quantus", theirs, passes=passes, tolerance=None)
    for name in ("parameter_randomization", "class_correlation"):
        yield Row(f"{name}, with saliency", partial(s.evaluate, "saliency", name), passes=4)
    yield Row("relevance_gain", partial(scored, "relevance_gain"), passes=16)
    yield Row("infidelity", partial(scored, "infidelity"), passes=51)
    assert len(METRICS) == 22, "a new metric needs a row"


def table_row(s):
    """Three rules and six metrics, with and without canonization. Four metrics are compared."""
    black = "region_perturbation(fill='black')"
    metrics = [
        "sparseness",
        "rank_accuracy",
        "pixel_energy",
        black,
        "average_sensitivity",
        "random_logit",
    ]
    models = {"plain": s.model, "canonized": s.canonized}

    def ours(count):
        return s.evaluate(FAMILIES, metrics, count, models).reshape(count, 6, 6)[..., :4]

    def column(name, canonized, count):
        def again(model, inputs, targets, **_):
            relevance = s.zennit(
                name, torch.tensor(inputs).float(), torch.tensor(targets), canonized
            )
            return relevance.sum(1, True).numpy()

        relevance = s.zennit(name, s.images[:count], s.target[:count], canonized).sum(1)
        kinds = (quantus.Sparseness, quantus.RelevanceRankAccuracy, quantus.RelevanceMassAccuracy)
        heatmaps = relevance.abs() / relevance.abs().amax((1, 2), keepdim=True)
        scores = [s.quantus(kind(**QUIET), heatmaps) for kind in kinds]
        regions = quantus.RegionPerturbation(
            s.side // 16, "morf", 50, perturb_baseline=0.0, **QUIET
        )
        scores.append(s.quantus(regions, relevance, softmax=True).mean(1))
        classes = prepare(s.model).labels.count
        for metric in (
            quantus.AvgSensitivity(nr_samples=10, lower_bound=0.05, **QUIET),
            quantus.RandomLogit(num_classes=classes, **QUIET),
        ):
            s.quantus(metric, relevance, explain_func=again)
        return np.stack(scores, axis=1)

    def theirs(count):
        return np.stack(
            [column(name, c, count) for c in (False, True) for name in FAMILIES], axis=1
        )

    passes = 2 * (12 * (3 + 4 + 3) + 3 * 50 + 1)
    if s.name == "densenet121":  # Zennit cannot canonize it
        return Row("five-family table", ours, passes=passes)
    return Row("five-family table", ours, "Zennit and Quantus", theirs, 3, passes, tolerance=0.02)


def axiom_rows(s):
    for axiom in AXIOMS:
        check = partial(xk.check_axioms, s.model, s.samples[:2], ["lrp_epsilon_plus"], [axiom])
        yield Row(f"axiom: {axiom}, of lrp_epsilon_plus", lambda n, check=check: check(), once=True)


def forward_row(s):
    @torch.no_grad()
    def stock(count):
        return torch.cat([s.whole(images) for images, _ in s.batches(count)])

    working = prepare(s.model)
    return Row("one forward pass", lambda n: working.logits(s.images[:n]), "stock PyTorch", stock)
