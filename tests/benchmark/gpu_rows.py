"""ResNet-50 and ViT-B with random weights, on CUDA at torch's default precision.

Both sides start from images on the CPU, and end with their results there.
"""

import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import quantus
import timm
import torch
import torchvision
from captum import attr
from PIL import Image
from torch import nn

import xaikit as xk
from tests.benchmark.python_rows import QUIET
from tests.benchmark.timing import Row, clock
from tests.benchmark.transformer_rows import lxt_relevance, with_lxt
from tests.peers import zennit_relevance
from xaikit.core.isolation import private_copy
from xaikit.core.randomness import global_seed
from xaikit.model.wrapper import IMAGENET

MODELS = ["resnet50", "vit_base"]
PHOTOS = 2048
BATCHES = (64, 256)  # that a peer tries


def jpeg_files(folder):
    """Different crops of the bundled photos at ImageNet's usual size, each with a box."""
    photos = [Image.fromarray(x) for x in _bytes(xk.load_samples().images)]
    rows = ["image,label,left,top,right,bottom"]
    for i in range(PHOTOS):
        shift, which = divmod(i, len(photos))
        left, top = divmod(shift, 16)
        photo = photos[which].resize((500, 375), box=(left, top, left + 200, top + 200))
        photo.save(folder / f"{i:04}.jpg", quality=95)
        rows.append(f"{i:04}.jpg,{i % 1000},100,50,400,300")
    (folder / "boxes.csv").write_text("\n".join(rows))
    return xk.load_samples(folder, folder / "boxes.csv")


def _bytes(images):
    return (255 * images).byte().permute(0, 2, 3, 1).numpy()


def at_best_batch(work):
    """`work(count, batch)` at the batch size that is the fastest in its first call."""
    best = []

    def run(count):
        if not best:
            times = {size: clock(partial(work, batch=size), count)[0] for size in 2 * BATCHES}
            best.append(min(times, key=times.get))
        return work(count, batch=best[0])

    return run


class Setting:
    def __init__(self, name, folder):
        self.is_vit = name == "vit_base"
        build = partial(timm.create_model, "vit_base_patch16_224")
        with global_seed(0):
            net = (build() if self.is_vit else torchvision.models.resnet50()).eval().cuda()
        self.model = xk.wrap_model(net, **IMAGENET, size=224)
        self.net = private_copy(net).requires_grad_(False)
        self.whole = nn.Sequential(torchvision.transforms.Normalize(**IMAGENET), self.net).eval()
        self.files = jpeg_files(folder)
        self.blob = xk.explain(self.model, self.files, "center")
        self.samples = xk.Samples(self.blob.images, self.blob.target, self.blob.masks)
        self.share = 8 if self.is_vit else 1  # a ViT-B takes longer, and so gets fewer images

    def peer(self, compute, passes=1):
        """`compute(images, target, batch)` on as many images at a time as a batch holds."""

        def work(count, batch):
            parts = (
                x[:count].split(max(1, batch // passes))
                for x in (self.blob.images, self.blob.target)
            )
            pairs = zip(*parts, strict=True)
            return torch.cat([compute(x.cuda(), t.cuda(), batch).detach().cpu() for x, t in pairs])

        return at_best_batch(work)

    def evaluate(self, samples, explainer, metrics, count):
        options = {"controls": False, "progress": False}
        scores = xk.evaluate(self.model, samples[:count], explainer, metrics, **options)
        return scores.value.to_numpy().reshape(count, -1)

    def row(self, name, ours, peer, theirs, images, target=2):
        """TF32 flips ReLUs, so the two agree only roughly. The tests compare them closely."""
        count = max(2, images // self.share)
        return Row(name, ours, peer, theirs, target, tolerance=None, images=count)


def rows(name):
    with tempfile.TemporaryDirectory() as folder:
        s = Setting(name, Path(folder))
        yield from explainer_rows(s)
        yield from metric_rows(s)
        yield from file_rows(s)


def explainer_rows(s):
    def row(name, peer, compute, images, passes=1):
        def ours(count):
            return xk.explain(s.model, s.samples[:count], name).attribution

        return s.row(name, ours, peer, s.peer(compute, passes), images)

    def grad_cam(x, target, batch):
        cam = attr.LayerGradCam(s.whole, s.net.layer4)
        maps = cam.attribute(x, target, relu_attributions=True)
        return cam.interpolate(maps, (224, 224), "bilinear")

    def saliency(x, target, batch):
        return attr.Saliency(s.whole).attribute(x.requires_grad_(), target, abs=False)

    def path(x, target, batch):
        return attr.IntegratedGradients(s.whole).attribute(x, target=target, n_steps=32)

    def smoothgrad(x, target, batch):
        tunnel = attr.NoiseTunnel(attr.Saliency(s.whole))
        return tunnel.attribute(x, nt_samples=32, stdevs=0.15, target=target, abs=False)

    def occlusion(x, target, batch):
        maps = attr.Occlusion(s.whole).attribute(
            x, (3, 32, 32), (3, 16, 16), target=target, perturbations_per_eval=batch // len(x)
        )
        return maps[:, :1]

    def zennit(name, x, target, batch):
        return zennit_relevance(s.net, s.model.normalize(x), target, name, batch=batch)

    yield row("integrated_gradients", "Captum", path, 64, passes=32)
    yield row("smoothgrad", "Captum", smoothgrad, 64, passes=32)
    yield row("occlusion", "Captum", occlusion, 32)
    yield row("saliency", "Captum", saliency, 1024)
    if not s.is_vit:
        yield row("grad_cam", "Captum", grad_cam, 2048)
        for name in ("lrp_epsilon_plus", "lrp_alpha2_beta1"):
            yield row(name, "Zennit", partial(zennit, name), 512)
    elif find_spec("lxt"):
        net = private_copy(s.net)
        lxt = partial(lxt_relevance, net, with_lxt(net))
        yield row("lrp_gamma", "LXT", lambda x, t, _: lxt(s.model.normalize(x), t), 1024)


def metric_rows(s):
    maps = xk.explain(s.model, s.samples[:256], "input_x_gradient").relevance()

    def scored(metrics, count):
        return s.evaluate(s.samples, {"stored": maps[:count]}, metrics, count)

    @torch.no_grad()
    def plain_loop(count, batch):
        areas = []
        for part in torch.arange(count).split(batch):
            x, target = s.blob.images[part].cuda(), s.blob.target[part, None].cuda()
            order = maps[part].cuda().flatten(1).argsort(descending=True)
            places = order.argsort().view(-1, 1, 224, 224)
            gone = [places < step * 224**2 // 20 for step in range(21)]
            curves = [
                torch.cat([s.whole(x * shown).softmax(1).gather(1, target) for shown in frames], 1)
                for frames in ([~pixels for pixels in gone], gone)
            ]
            areas.append(torch.trapezoid(torch.stack(curves, 1), dx=1 / 20).cpu())
        return torch.cat(areas)

    def regions(count, batch):
        metric = quantus.RegionPerturbation(
            14, regions_evaluation=50, perturb_baseline=0.0, **QUIET
        )
        arrays = [x[:count].numpy() for x in (s.blob.images, s.blob.target, maps[:, None])]
        falls = metric(s.whole, *arrays, batch_size=batch, device="cuda", softmax=True)
        return np.mean(falls, 1, keepdims=True)

    both, black = ["deletion", "insertion"], "region_perturbation(fill='black')"
    loop = at_best_batch(plain_loop)
    yield s.row("deletion and insertion", partial(scored, both), "a plain loop", loop, 128)
    theirs = partial(regions, batch=64)  # it takes too long to try several
    yield s.row("region_perturbation", partial(scored, black), "Quantus", theirs, 32, target=10)
    yield Row("road", partial(scored, "road"), images=256 // s.share)


def file_rows(s):
    for name, metrics, images in [("IoU", "iou", 2048), ("the default metrics", None, 512)]:
        ours, floor = (partial(s.evaluate, x, "grad_cam", metrics) for x in (s.files, s.samples))
        yield s.row(f"JPEG files, grad_cam and {name}", ours, "from tensors", floor, images, 0.7)
