import pytest
import timm
import torch
import torchvision
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, plain, random, seeded
from tests.peers import zennit_relevance

RULES = ["excitation_backprop", "lrp_epsilon_plus", "lrp_alpha2_beta1", "lrp_gamma", "lrp_epsilon"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Contributions 3, 1 and -2, and a bias of 1.
        ("lrp_epsilon", [3 / 3, 1 / 3, -2 / 3]),
        ("excitation_backprop", [3 / 5, 1 / 5, 0]),
        ("lrp_epsilon_plus", [3 / 5, 1 / 5, 0]),
        ("lrp_alpha2_beta1", [6 / 5, 2 / 5, -1]),
        ("lrp_gamma(gamma=1)", [6 / 8, 2 / 8, -2 / 8]),
    ],
)
def test_one_unit_by_hand(name, expected):
    net = seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, (1, 3)), nn.Flatten()))
    net[0].weight.data[0], net[0].bias.data[0] = torch.tensor([3.0, -1.0, -4.0]), 1.0
    model = xk.wrap_model(net, mean=0.5, std=0.5)  # the inputs become 1, -1 and 0.5
    result = xk.explain(model, torch.tensor([[[[1, 0, 0.75]]]]), name, target=0)
    assert result.attribution.flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module", params=["vgg", pytest.param("resnet", marks=pytest.mark.slow)])
def network(request, resnet18):
    if request.param == "vgg":
        features = lambda: torchvision.models.vgg.make_layers([8, 8, "M", 16, 16, "M"], True)  # noqa: E731
        head = lambda: [nn.Flatten(), nn.Linear(4096, 9), nn.ReLU(), nn.Linear(9, 1000)]  # noqa: E731
        return seeded(lambda: nn.Sequential(features(), *head()))
    net = seeded(torchvision.models.resnet18)
    net.load_state_dict(resnet18.net.state_dict())
    net.avgpool = nn.AvgPool2d(2)
    return net


@pytest.mark.parametrize("canonized", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_agrees_with_zennit(network, name, canonized):
    # In float64, since the epsilon and gamma rules divide by sums that nearly cancel.
    net, images, target = network.double(), random(2, 3, 64, 64).double(), torch.tensor([3, 500])
    model = xk.wrap_model(net, mean=0.45, std=0.25, size=64)
    expected = zennit_relevance(net, model.normalize(images), target, name, canonized)
    result = xk.explain(xk.canonize(model) if canonized else model, images, name, target=target)
    assert gap(result.attribution, expected) < 1e-3


def branching():
    """A residual sum, a concatenation and a squeeze-and-excitation gate, without any bias."""

    def flow(self, x):
        x = self.stem(x)
        x = self.joined(torch.cat([x + self.residual(x), x], dim=1))
        x = self.gated(x * self.gate(x.mean((2, 3), keepdim=True)))
        return self.head(x.mean((2, 3)))

    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.ReLU())

    def make():
        gate = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Sigmoid())
        layers = {"stem": block(3, 8), "residual": block(8, 8), "joined": nn.Identity()}
        head = nn.Linear(16, 3, bias=False)
        return Net(flow, **layers, gate=gate, gated=nn.Identity(), head=head)

    return seeded(make)


@pytest.mark.parametrize("name", RULES)
def test_relevance_is_conserved_in_every_layer_without_biases(name):
    model = xk.wrap_model(branching(), mean=0.5, std=0.01)
    explanation = xk.explain(model, random(2, 3, 12, 12), name)
    layers = xk.layer_relevance(explanation)
    assert torch.equal(layers["input"], explanation.attribution)
    for layer in ("input", "stem", "joined", "gated", "head"):
        assert layers[layer].flatten(1).sum(1).tolist() == pytest.approx([1, 1], abs=0.01), layer
    assert "gate" not in layers or not layers["gate"].any()


def test_epsilon_is_input_times_gradient_over_the_logit():
    net, images = plain().double(), random(2, 3, 4, 4).double()
    del net[6]  # an average has a fixed stabiliser of its own
    relevance = xk.explain(net, images, "lrp_epsilon", target=0, epsilon=1e-12).attribution
    expected = xk.explain(net, images, "input_x_gradient", target=0).attribution
    assert gap(relevance * net(images)[:, 0, None, None, None], expected) < 1e-6


def test_a_sum_as_the_only_logit():
    net = Net(lambda self, x: x.flatten(1).sum(1))
    result = xk.explain(net, torch.tensor([[1.0, 3.0]]), "lrp_epsilon_plus")
    assert result.attribution.tolist() == [pytest.approx([0.25, 0.75], abs=1e-5)]


def test_epsilon_stays_near_input_times_gradient_through_batch_norm(resnet18):
    photo = xk.load_samples()[:1]
    relevance = xk.explain(resnet18, photo, "lrp_epsilon").attribution
    inputs = resnet18.normalize(photo.images).requires_grad_()
    logit = resnet18.net(inputs)[0, 282]
    expected = inputs * torch.autograd.grad(logit, inputs)[0] / logit
    assert gap(relevance, expected) < 0.02


def test_gamma_by_depth():
    net, images = plain(), random(2, 3, 8, 8)
    low, mixed, high = (
        xk.layer_relevance(xk.explain(net, images, "lrp_gamma", gamma=gamma))
        for gamma in (0.1, [2, 0.1], 2)
    )
    assert torch.equal(mixed["2"], low["2"]) and gap(mixed["2"], high["2"]) > 0.05
    assert gap(mixed["input"], low["input"]) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["efficientnet_b0", "mobilenet_v3_small", "densenet121", "shufflenet_v2_x0_5"]
    + ["timm/efficientnet_b0", "timm/mobilenetv3_small_100", "timm/resnetv2_50", "timm/seresnet18"],
)
def test_unmodified_architectures(name):
    create = timm.create_model if "/" in name else torchvision.models.get_model
    net = xk.wrap_model(seeded(lambda: create(name.split("/")[-1])).double(), size=64)
    images = random(1, 3, 64, 64).double()
    for model in (net, xk.canonize(net)):
        for rule in ("lrp_epsilon_plus", "excitation_backprop", "guided_backprop"):
            attribution = xk.explain(model, images, rule).attribution
            assert attribution.isfinite().all() and attribution.any(), rule
        total = xk.explain(model, images, "deeplift", target=0).attribution.sum()
        change = (model(images) - model(0 * images))[0, 0]
        assert total.item() == pytest.approx(change.item(), rel=1e-3, abs=1e-12)


def test_timms_and_torchvisions_resnet_agree(resnet18):
    twin = seeded(torchvision.models.resnet18)
    twin.load_state_dict(resnet18.net.state_dict())
    twin, photo = xk.wrap_model(twin, resnet18.mean, resnet18.std), xk.load_samples()[:1]
    for name in ("lrp_alpha2_beta1", "deeplift", "guided_backprop"):
        assert gap(*(xk.explain(m, photo, name).attribution for m in (resnet18, twin))) < 1e-5
