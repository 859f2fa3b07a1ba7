"""Class activation maps: the choice of a layer, its layout, and the formulas."""

from functools import partial
from itertools import permutations

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from pytorch_grad_cam import GradCAMPlusPlus, ScoreCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, plain, random, seeded
from tests.test_models import IMAGES, assert_twins, rewritten
from xaikit.explainers.features import feature_maps
from xaikit.model.cache import prepare


@pytest.mark.parametrize(
    ("name", "kind"), [("grad_cam_pp", GradCAMPlusPlus), ("score_cam", ScoreCAM)]
)
def test_agrees_with_the_grad_cam_package(name, kind, shapes):
    model, image = xk.load_model("shapes"), shapes.images[:1]
    ours = xk.explain(model, image, name, target=0).heatmap()[0]
    with kind(model, [model.net.stage4]) as cam:
        theirs = cam(image, [ClassifierOutputTarget(0)])[0]
    assert gap((ours - ours.min()) / (1 - ours.min()), theirs) < 0.02


@pytest.mark.slow
def test_grad_cam_finds_a_hugging_face_vits_token_grid():
    from pytorch_grad_cam import GradCAM
    from transformers import ViTForImageClassification

    net = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    model, photo = xk.wrap_model(net, mean=0.5, std=0.5), xk.load_samples()["polar_bear"]
    explanation = xk.explain(model, photo)
    layer = explanation.settings["layer"]
    assert layer.endswith("11.layernorm_before") and explanation.classes == ["ice bear"]

    def as_grid(tokens):
        return tokens[:, 1:].transpose(1, 2).unflatten(2, (14, 14))

    with GradCAM(model, [net.get_submodule(layer)], reshape_transform=as_grid) as cam:
        assert gap(explanation.heatmap(), cam(photo.images, None)) < 0.02
    other = xk.explain(model, photo, layer=layer.replace("11", "9"))
    assert "9" in other.settings["layer"] and gap(other.heatmap(), explanation.heatmap()) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("vit_tiny_patch16_224", "blocks.11.norm1"),
        ("deit_tiny_distilled_patch16_224", "blocks.11.norm1"),
        ("swin_tiny_patch4_window7_224", "norm"),
        ("mobilenetv3_small_050", "blocks"),
        ("resnet10t", "layer4"),
    ],
)
def test_the_default_layer_of_timm_models(name, layer):
    explanation = xk.explain(seeded(lambda: timm.create_model(name)), random(1, 3, 224, 224))
    assert explanation.settings["layer"] == layer
    assert explanation.attribution.shape == (1, 1, 224, 224)


def functional(self, x):
    x = F.max_pool2d(F.relu(self.body[0](x)), 2)
    return self.body[8](
        F.max_pool2d(F.relu(self.body[3](x)), 2).mean((2, 3), keepdim=True).squeeze()
    )


@pytest.mark.parametrize("net", [Net(functional, body=plain()), rewritten(lambda s, x: s.relu(x))])
def test_cams_use_the_last_grid_however_it_is_written(net):
    assert_twins(net, plain(), ["grad_cam_pp", "lrp_epsilon"])
    assert gap(*(xk.explain(n, IMAGES[:1], "saliency").attribution for n in (net, plain()))) < 1e-5
    verdicts = xk.check_axioms(net, IMAGES, "grad_cam_pp", "implementation_invariance")
    assert verdicts.tries.item() > 0


def test_a_functional_convolution_can_be_the_last_grid():
    def flow(self, x):
        last = self.body[3]
        x = F.conv2d(self.body[:3](x), last.weight, last.bias, (1, 1), (1, 1), (1, 1), 1)
        return self.body[8](x.mean((2, 3)))

    twin = plain()
    del twin[4:6]
    images, targets = IMAGES[[0, 0, 0]], [0, 1, 2]
    ours, expected = (
        xk.explain(n, images, target=targets) for n in (Net(flow, body=plain()), twin)
    )
    assert ours.settings["layer"] == "@conv2d_1"
    assert gap(ours.attribution, expected.attribution) < 1e-4


def test_grad_cam_looks_past_an_attention_gate():
    def flow(self, x):
        x = self.body[:6](x)
        return self.body[8](self.after(x * self.gate(x).sigmoid()).mean((2, 3)))

    net = seeded(lambda: Net(flow, body=plain(), gate=nn.Conv2d(8, 1, 1), after=lambda x: x))
    twin = seeded(lambda: Net(flow, body=plain(), gate=nn.Conv2d(8, 1, 1), after=nn.Identity()))
    assert_twins(net, twin, ["grad_cam_pp"])
    assert xk.explain(twin, IMAGES).settings["layer"] == "after"


# Models whose feature maps are known, against Grad-CAM by plain autograd

X = random(3, 3, 32, 48).double()
NOTED = []


def stage(stride=8, width=8):
    return nn.Sequential(nn.Conv2d(3, width, stride, stride), nn.ReLU())


def note(x, as_maps=lambda x: x):
    """Marks the feature maps in a model's forward pass, with the way to read them."""
    NOTED.append((x, as_maps))
    return x


def assert_right(flow, images=X, layer=None, layout=None, **layers):
    """Grad-CAM of every class is that of the noted maps. `layers` make the model's modules."""
    layers = {"body": stage, "head": lambda: nn.Linear(8, 4)} | layers
    net = seeded(lambda: Net(flow, **{name: make() for name, make in layers.items()})).double()
    found, expected = [], []
    for target in range(4):
        explanation = xk.explain(net, images, "grad_cam", target, layer=layer, layout=layout)
        found.append(explanation.attribution)
        for image in images:
            NOTED.clear()
            logit, parts = net(image[None])[0, target], []
            for x, as_maps in NOTED:
                (g,) = torch.autograd.grad(logit, x, retain_graph=True)
                parts.append((as_maps(g).sum((2, 3), keepdim=True) * as_maps(x)).sum(1)[None])
            finest = max((part.shape[2:] for part in parts), key=torch.Size.numel)
            cam = sum(F.interpolate(part, finest, mode="bilinear") for part in parts).relu()
            expected.append(F.interpolate(cam / finest.numel(), image.shape[1:], mode="bilinear"))
    assert gap(torch.cat(found), torch.cat(expected)) < 1e-9
    return explanation.settings["layer"]


class GeM(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x.clamp(min=1e-6) ** 3, x.shape[2:]).flatten(1) ** (1 / 3)


class WeightedPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Conv2d(8, 4, 1), nn.Tanh(), nn.Conv2d(4, 1, 1))

    def forward(self, x):
        return (x.flatten(2) * self.score(x).flatten(2).softmax(2)).sum(2)


class ConvAttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.both = nn.Parameter(torch.randn(8)), nn.Conv2d(8, 16, 1)

    def forward(self, x):
        keys, values = self.both(x).flatten(2).chunk(2, dim=1)
        weights = torch.einsum("c,nct->nt", self.query, keys).softmax(1)
        return torch.einsum("nt,nct->nc", weights, values)


class QueryPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        tokens = x.flatten(2).permute(2, 0, 1)
        tokens = torch.cat([tokens.mean(0, keepdim=True), tokens]) + 0.1
        return self.attend(tokens[:1], tokens, tokens)[0][0]


class Pyramid(nn.Module):
    def forward(self, x):
        return sum(F.adaptive_max_pool2d(x, n).mean((2, 3)) for n in (1, 2, 3))


class LastState(nn.LSTM):
    def __init__(self):
        super().__init__(8, 8, batch_first=True)

    def forward(self, x):
        return super().forward(x.flatten(2).mT)[0][:, -1]


class Weighing(nn.Module):
    """Pools tokens (N, T, 8), with the help of `width` scores for each."""

    def __init__(self, pool, width=1):
        super().__init__()
        self.pool, self.score = pool, nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, width))

    def forward(self, x):
        tokens = x.flatten(2).mT
        return self.pool(tokens, self.score(tokens))


def vlad(tokens, scores):
    residuals = tokens[:, :, None] - torch.linspace(0, 1, 16).to(tokens).view(2, 8)
    residuals *= scores.softmax(2)[..., None]
    return F.normalize(residuals.sum(1).flatten(1))


def inline(pool, width=1):
    """The same pool, with no module round it."""
    return lambda: Weighing(pool, width).double().forward


def adaptive(size, *after):
    layers = nn.AdaptiveAvgPool2d(size), *after, nn.Flatten()
    return lambda: nn.Sequential(*layers, nn.Linear(8 * size**2, 8))


def both_adaptive(x):
    both = torch.cat([F.adaptive_avg_pool2d(x, 2), F.adaptive_max_pool2d(x, 2)], dim=1)
    return both.flatten(1).view(-1, 8, 8).cumsum(1).mean(1)


POOLS = {
    "softmax, then sum": inline(lambda t, s: (t * s.softmax(1)).sum(1)),
    "softmax, then mean": inline(lambda t, s: (s.softmax(1) * t).mT.mean(2)),
    "softmax for each channel": inline(lambda t, s: (t * s.softmax(1)).sum(1), 8),
    "softmax and @": inline(lambda t, s: (s.softmax(1).mT @ t)[:, 0]),
    "softmax by hand": inline(lambda t, s: (t * (s.exp() / s.exp().sum(1, True))).sum(1), 8),
    "weighted mean": inline(lambda t, s: (t * s.sigmoid()).sum(1) / s.sigmoid().sum(1)),
    "vlad": inline(vlad, 2),
    "vlad as a module": partial(Weighing, vlad, 2),
    "adaptive, smaller": adaptive(2),
    "adaptive, larger": adaptive(7),
    "adaptive, then a norm": adaptive(2, nn.BatchNorm2d(8), nn.Flatten(2)),
    "adaptive mean and maximum": lambda: both_adaptive,
    "gem": GeM,
    "functional gem": lambda: lambda x: x.clamp(min=1e-6).pow(3).mean((2, 3)).pow(1 / 3),
    "weighted": WeightedPool,
    "convolutional attention": ConvAttentionPool,
    "query": QueryPool,
    "timm's attention": lambda: timm.layers.AttentionPool2d(8, (4, 6), num_heads=2),
    "rotary attention": lambda: timm.layers.RotAttentionPool2d(8, embed_dim=16, num_heads=2),
    "log-sum-exp": lambda: lambda x: (5 * x).flatten(2).logsumexp(2) / 5,
    "rows, then columns": lambda: lambda x: x.mean(2).amax(2),
    "strips": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((1, 6)), nn.Flatten(), nn.Linear(48, 8)),
    "mean and maximum": lambda: lambda x: x.mean((2, 3)) + F.adaptive_max_pool2d(x, 1).flatten(1),
    "covariance": lambda: lambda x: (x.flatten(2) @ x.flatten(2).mT).mean(2),
    "dense as a convolution": lambda: nn.Sequential(
        nn.Conv2d(8, 8, (4, 5)),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ),
    "pyramid": Pyramid,
    "recurrent": LastState,
    "dense": lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(192, 8), nn.Tanh()),
}


@pytest.mark.parametrize("pool", POOLS)
def test_no_part_of_the_pooling_is_taken_for_feature_maps(pool):
    def flow(self, x):
        return self.head(self.pool(note(self.body(x)))[:, :8])

    assert assert_right(flow, pool=POOLS[pool]) == "body"


@pytest.mark.parametrize(
    "last",
    [
        partial(nn.MaxPool2d, 2),
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Conv2d(8, 8, 3, padding=1)),
        lambda: Net(lambda self, x: x * x.sigmoid()),
    ],
)
def test_what_only_resembles_a_part_of_the_pooling_is_a_stage(last):
    def flow(self, x):
        return self.head(note(self.last(self.body(x))).sum((2, 3)))

    assert assert_right(flow, last=last) == "last"


def swish(x):
    return x * x.sigmoid()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return swish(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x - swish(x))


def calling(function):
    return lambda x: function(x)


SCRIPTS = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


@SCRIPTS
@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda: calling(Swish.apply), "@custom_function_1"),
        (lambda: calling(torch.jit.script(swish)), "@script_1"),
        (lambda: torch.jit.script(nn.Mish()), "@script_1"),
        (lambda: torch.jit.script(nn.ReLU(inplace=True)), "@script_1"),
    ],
)
def test_activations_that_torch_hides(make, layer):
    def ahead(self, x):
        return self.head(note(self.late(self.act(self.body(x)))).mean((2, 3)))

    def last(self, x):
        return self.head(note(self.act(self.late(self.act(self.body(x))))).mean((2, 3)))

    def patched():
        return torch.ScriptFunction.__call__, torch.ScriptMethod.__call__

    before = patched()
    layers = {"body": lambda: stage()[0], "act": make, "late": lambda: nn.Conv2d(8, 8, 1)}
    assert assert_right(ahead, **layers) == "late"
    assert assert_right(last, **layers) == layer
    assert patched() == before


def test_a_custom_function_whose_result_is_read_twice():
    def flow(self, x):
        maps = note(Swish.apply(self.body[0](x)))
        return self.head(maps.mean((2, 3)) + torch.cat([maps], dim=1).amax((2, 3)))

    assert assert_right(flow) == "@custom_function"


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_any_order_of_axes_is_read(order):
    """The three axes have one length, and the batch too, so no size gives anything away."""
    back = np.argsort(order).tolist()

    def flow(self, x):
        x = note(self.last(self.body(x).permute(order)), lambda y: y.permute(back))
        return self.head(x.permute(back).mean((2, 3)))

    layers = {"body": lambda: stage(width=2), "head": lambda: nn.Linear(2, 4), "last": nn.Tanh}
    assert assert_right(flow, X[:2, :, :16, :16], **layers) == "last"


@pytest.mark.parametrize("seed", range(4))
def test_patches_are_found_in_any_order_among_any_number_of_other_tokens(seed):
    extra = 1 + 7 * seed
    order = random(24 + extra, seed=seed).argsort()
    patches, first = order.argsort()[extra:], int(order.argmin())

    def flow(self, x):
        tokens = self.body(x).flatten(2).permute(2, 0, 1)
        tokens = torch.cat([self.extra.weight[:, None].expand(-1, len(x), -1), tokens])[order]
        y = note(self.norm(tokens), lambda t: t[patches].permute(1, 2, 0).unflatten(2, (4, 6)))
        tokens = tokens + self.attend(y, y, y)[0]
        return self.head(self.after(tokens)[first])

    norm, attend = partial(nn.LayerNorm, 8), partial(nn.MultiheadAttention, 8, 2)
    layers = {"extra": lambda: nn.Embedding(extra, 8), "attend": attend}
    assert assert_right(flow, norm=norm, after=norm, **layers) == "norm"


def with_class_token(self, x):
    tokens = self.body(x).flatten(2).mT
    return torch.cat([self.token.weight.expand(len(x), 1, 8), tokens], dim=1)


def patches(tokens):
    return tokens[:, 1:].mT.unflatten(2, (4, 6))


def attention(self, x):
    return x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, dim=2))


TOKENS = {"token": lambda: nn.Embedding(1, 8), "qkv": lambda: nn.Linear(8, 24)}


def test_attention_without_a_norm():
    def flow(self, x):
        tokens = note(attention(self, with_class_token(self, x)), patches)
        return self.head(attention(self, tokens)[:, 0])

    assert assert_right(flow, **TOKENS) == "@add"


def test_a_head_of_class_token_and_patch_mean_has_both_explained():
    def flow(self, x):
        tokens = with_class_token(self, x)
        tokens = tokens + attention(self, note(self.before(tokens), patches))
        tokens = note(self.after(tokens), patches)
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1))

    norm, head = partial(nn.LayerNorm, 8), partial(nn.Linear, 16, 4)
    assert assert_right(flow, before=norm, after=norm, head=head, **TOKENS) == ("before", "after")


def test_shifted_windows_in_the_batch_axis():
    def as_maps(windows):
        grid = windows.reshape(-1, 2, 3, 2, 2, 8).permute(0, 5, 1, 3, 2, 4).reshape(-1, 8, 4, 6)
        return grid.roll((-1, -1), (2, 3))

    def flow(self, x):
        grid = self.body(x).roll((1, 1), (2, 3)).view(-1, 8, 2, 2, 3, 2)
        windows = note(self.norm(grid.permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, 8)), as_maps)
        return self.head(windows.reshape(len(x), -1, 8).amax(1))

    assert assert_right(flow, norm=lambda: nn.LayerNorm(8)) == "norm"


def ensemble(self, x):
    fine, coarse = note(self.body(x)), note(self.other(x))
    return self.head(fine.mean((2, 3)) - 2 * coarse.mean((2, 3)))


def test_an_ensemble_of_two_resolutions():
    assert assert_right(ensemble, other=lambda: stage(16)) == ("body", "other")
    assert_right(ensemble, layer=["other", "body"], other=lambda: stage(5))


def test_a_head_that_reads_two_stages():
    def flow(self, x):
        early = note(self.body(x))
        return self.head(early.mean((2, 3)) + note(self.late(early)).mean((2, 3)))

    assert assert_right(flow, late=lambda: nn.Conv2d(8, 8, 2, 2)) == ("body", "late")


def mirrored_too(self, x):
    a, b = note(self.body(x)), note(self.body(x.flip(3)), lambda y: y.flip(3))
    return self.head((a + b).mean((2, 3)))


def mirrored_in_the_batch(self, x):
    both = self.body(torch.cat([x, x.flip(3)]))
    note(both, lambda y: torch.cat([y[:1], y[1:].flip(3)], dim=1))
    return self.head(both.mean((2, 3))).view(2, -1, 4).mean(0)


def in_tiles(self, x):
    tiles = self.body(torch.stack(x.chunk(2, dim=3), dim=1).flatten(0, 1))
    note(tiles, lambda y: torch.cat([y[:1], y[1:]], dim=3))
    return self.head(tiles.mean((2, 3))).view(-1, 2, 4).amax(1)


def letterboxed(self, x):
    maps = note(self.body(F.pad(x, (0, 0, 8, 8))), lambda y: y[:, :, 1:-1])
    return self.head(maps.mean((2, 3)))


def as_groups(self, x):
    """The batch as groups of channels, as in a convolution with weights for each image."""
    weight = self.body[0].weight.repeat(len(x), 1, 1, 1)
    maps = F.conv2d(x.reshape(1, -1, 32, 48), weight, stride=8, groups=len(x)).view(-1, 8, 4, 6)
    return self.head(note(self.body[1:](maps)).mean((2, 3)))


def test_images_as_groups_of_channels():
    assert assert_right(as_groups) == "body.1"


def looping(size):
    def flow(self, x):
        parts = [note(self.body(part)).mean((2, 3)) for part in x.split(size)]
        return self.head(torch.cat(parts))

    return flow


@pytest.mark.parametrize("layer", [None, "body"])
@pytest.mark.parametrize(
    "flow", [mirrored_too, mirrored_in_the_batch, in_tiles, letterboxed, looping(1), looping(2)]
)
def test_a_backbone_that_sees_the_images_in_other_ways(flow, layer):
    assert assert_right(flow, layer=layer) == "body"


def test_a_module_that_some_of_the_maps_pass_by_is_not_chosen():
    def flow(self, x):
        maps = note(self.body(x))
        return self.head(self.drop(maps).mean((2, 3)) + maps.amax((2, 3)))

    assert_right(flow, drop=nn.Dropout)


def test_a_head_on_detached_features():
    def flow(self, x):
        return self.head(note(self.body(x).detach().requires_grad_()).mean((2, 3)))

    assert assert_right(flow) == "@detach"


def test_a_last_activation_whose_result_is_discarded():
    def flow(self, x):
        maps = self.body[0](x)
        maps.relu_()
        return self.head(note(maps).mean((2, 3)))

    assert assert_right(flow) == "@relu"


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda w: -w.abs(), lambda w: 1e-30 * w])
def test_the_weights_have_no_say_in_the_choice(spoil):
    net = seeded(lambda: timm.create_model("test_resnet"))
    for weight in net.parameters():
        weight.data = spoil(weight.data)
    assert xk.explain(net, random(1, 3, 64, 64)).settings["layer"] == "layer4"


def test_the_choice_takes_three_small_passes_once(exports):
    model = prepare(plain(), (3, 16, 16))
    sizes = []
    model.net.register_forward_pre_hook(lambda net, inputs: sizes.append(len(inputs[0])))
    for _ in range(2):
        xk.explainers.grad_cam(model, IMAGES[:1], torch.tensor([0]))
    assert sizes == [2, 2, 2, 1, 1] and not exports


# What cannot be measured is asked for


def through_numpy(x):
    return x.new_tensor(x.detach().cpu().numpy())


@pytest.mark.parametrize(
    "other_way", [lambda x: x.mean((1, 2, 3)), lambda x: through_numpy(x).amax((1, 2, 3))]
)
def test_a_way_round_the_last_stage_is_refused(other_way):
    net = Net(lambda self, x: self.body(x) + other_way(x)[:, None], body=plain())
    with pytest.raises(xk.NotApplicable, match="another way.*layer='body.5'"):
        xk.explain(net, IMAGES)
    found, expected = xk.explain(net, IMAGES, layer="body.5"), xk.explain(plain(), IMAGES)
    assert gap(found.attribution, expected.attribution) < 1e-6


def test_a_last_stage_that_cannot_be_measured_is_not_passed_over():
    net = Net(lambda self, x: self.body[3:](warped(self.body[:3](x))), body=plain())
    with pytest.raises(xk.NotApplicable, match="later ones.*layer='body.2'"):
        xk.explain(net, IMAGES)


@SCRIPTS
@pytest.mark.parametrize("start", [3, 6])
def test_a_script_that_may_hold_the_last_stage_is_refused(start):
    body = plain()
    net = nn.Sequential(body[:start], torch.jit.script(body[start:]))
    with pytest.raises(xk.NotApplicable, match="later ones.*layer="):
        xk.explain(net, IMAGES)


@SCRIPTS
@pytest.mark.parametrize("move", [lambda x: x.flip(3), lambda x: warped(x) + x.mean()])
def test_a_script_that_moves_the_cells_is_refused(move):
    script = torch.jit.trace(move, IMAGES, check_trace=False)
    with pytest.raises(xk.NotApplicable, match="layout="):
        xk.explain(Net(lambda self, x: self.body(script(x)), body=plain()), IMAGES)


def warped(x):
    turn = x.new_tensor([[0, 1, 0], [1, 0, 0]]).expand(len(x), 2, 3)
    return F.grid_sample(x, F.affine_grid(turn, x.shape, False), align_corners=False)


@pytest.mark.parametrize("view", [lambda x: x[..., :8], warped, lambda x: torch.fft.fft2(x).abs()])
def test_maps_that_do_not_lie_over_the_image_are_refused(view):
    net = Net(lambda self, x: self.body(view(self.up(x))), body=plain(), up=nn.Upsample(32))
    for layer in (None, "body.5"):
        with pytest.raises(xk.NotApplicable, match="grid of features over the whole.*layout="):
            xk.explain(net, IMAGES, layer=layer)


@pytest.mark.parametrize(
    ("layout", "arrange", "as_maps"),
    [
        ("NCHW", lambda x: x, lambda x: x),
        ("N W H C", lambda x: x.transpose(1, 3), lambda x: x.transpose(1, 3)),
        ("N 1+4x6 C", lambda x: F.pad(x.flatten(2), (1, 0)).mT, patches),
        (
            "4x6+2 N C",
            lambda x: F.pad(x.flatten(2), (0, 2)).permute(2, 0, 1),
            lambda x: x[:24].permute(1, 2, 0).unflatten(2, (4, 6)),
        ),
    ],
)
def test_a_layout_can_be_given(layout, arrange, as_maps):
    def flow(self, x):
        x = note(self.last(arrange(self.body(through_numpy(x)))), as_maps)
        return self.head(as_maps(x).mean((2, 3)))

    assert_right(flow, layer="last", layout=layout, last=nn.Tanh)


@pytest.mark.parametrize("layout", ["NCH", "CNHW", "NCHH", "N 4x4 C", "NTC", "channels last", 3])
def test_a_layout_that_does_not_fit_is_refused(layout):
    with pytest.raises(xk.XaikitError, match="layout.*NHWC"):
        xk.explain(plain(), IMAGES, layout=layout)


def test_a_layer_whose_patches_nothing_reads_is_refused():
    net = seeded(lambda: timm.create_model("test_vit", img_size=32, depth=2))
    with pytest.raises(xk.NotApplicable, match="only its class token.*layer='blocks.1.norm1'"):
        xk.explain(net, random(1, 3, 32, 32), layer="blocks.1")


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_score_cam_needs_no_gradient():
    int8 = torch.ao.quantization.quantize_dynamic(plain(), {nn.Linear})
    detached = Net(lambda self, x: self.body(x).detach(), body=plain())
    expected = xk.explain(plain(), IMAGES, "score_cam", 0).attribution
    for net, tolerance in ((int8, 0.02), (detached, 1e-6)):
        assert gap(xk.explain(net, IMAGES, "score_cam", 0).attribution, expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("ResNet", {"depths": [1] * 4}, ["resnet.encoder"]),
        ("ConvNext", {"depths": [1] * 4}, ["convnext.encoder"]),
        ("Swin", {"depths": [2] * 4, "window_size": 2}, ["swin.layernorm"]),
        (
            "ViT",
            {"num_hidden_layers": 2, "image_size": (64, 96), "patch_size": 32},
            ["1.layernorm_before"],
        ),
        ("Dinov2", {"num_hidden_layers": 2, "patch_size": 32}, ["1.norm1", "dinov2.layernorm"]),
    ],
)
def test_hugging_faces_classifiers(family, options, layers):
    import transformers

    def as_maps(x):
        return x if x.ndim == 4 else x[:, -6:].mT.unflatten(2, (2, 3))

    def keep(module, inputs, output):
        note(getattr(output, "last_hidden_state", output), as_maps)

    def make():
        config = getattr(transformers, f"{family}Config")(num_labels=4, **options)
        net = getattr(transformers, f"{family}ForImageClassification")(config)
        for name, module in net.named_modules():
            if name.endswith(tuple(layers)):
                module.register_forward_hook(keep)
        return net

    assert_right(lambda self, x: self.net(x).logits, random(2, 3, 64, 96).double(), net=make)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("swin_tiny_patch4_window7_224", "layers.0.blocks.1.attn.qkv"),  # shifted, padded windows
        ("hiera_tiny_224", "blocks.1"),  # tokens in the order in which they will be pooled
        ("maxvit_pico_rw_256", "stages.0.blocks.0.attn_grid.attn.qkv"),
    ],
)
def test_a_cell_responds_most_to_its_own_place_in_the_image(name, layer):
    net = seeded(lambda: timm.create_model(name, img_size=(64, 96)))
    model = prepare(net.double(), (3, 64, 96))
    images = torch.zeros(2, 3, 64, 96).double()
    for top, left in ((8, 64), (48, 16)):
        images[1] = 0
        images[1, :, top : top + 8, left : left + 8] = 1
        maps, _ = feature_maps(model, model.as_input(images), None, layer, None)
        change = F.interpolate((maps[1] - maps[0]).norm(dim=0)[None, None], (64, 96))[0, 0]
        assert change[top : top + 8, left : left + 8].max() == change.max() > 0


@pytest.mark.slow
def test_mobilevits_unfolded_tokens_are_folded_back():
    net, images = seeded(lambda: timm.create_model("mobilevit_xxs")), random(3, 3, 64, 96)
    model = prepare(xk.wrap_model(net, device="cpu"), (3, 64, 96))
    before, _ = feature_maps(model, images, None, "stages.2.1.conv_1x1", None)
    after, _ = feature_maps(model, images, None, "stages.2.1.transformer.0.norm1", None)
    norm = net.stages[2][1].transformer[0].norm1
    assert gap(after, norm(before.movedim(1, 3)).movedim(3, 1)) < 1e-5
