"""The fast copy, and everything else that is kept between calls."""

import math

import pytest
import torch
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, plain, random, seeded
from xaikit.model.cache import prepare

IMAGES = random(2, 3, 16, 16)
SCALE = 1.0


def sped_up(net):
    model = prepare(net, (3, 16, 16))
    model.expect(math.inf)
    return model


def own_gradient(net):
    images = IMAGES.clone().requires_grad_()
    return torch.autograd.grad(net(images)[:, 1].sum(), images)[0]


def saliency(net):
    return xk.explain(net, IMAGES, "saliency", target=1).attribution


def test_a_small_job_builds_no_graph_and_a_large_one_a_fast_copy(exports, shapes):
    model = xk.load_model()
    small = ["grad_cam", "saliency", "integrated_gradients", "occlusion"]
    before = xk.evaluate(model, shapes[:2], small, ["iou", "deletion"])
    assert not exports and prepare(model).fast_graph is None
    xk.explain(model, xk.make_shapes(100), "integrated_gradients", steps=1)
    assert len(exports) == 1 and prepare(model).fast_graph is not None
    after = xk.evaluate(model, shapes[:2], small, ["iou", "deletion"])
    assert after.value.tolist() == pytest.approx(before.value.tolist(), abs=1e-3)


@pytest.mark.parametrize("layer", ["stage1.0", "stage1.1", "stage1", "stage2.0", "stage4", None])
def test_a_layers_maps_are_the_same_with_a_fast_copy(layer, shapes):
    slow, fast = xk.load_model(), xk.load_model()
    prepare(fast).expect(math.inf)
    a, b = (xk.explain(model, shapes, layer=layer).attribution for model in (slow, fast))
    assert prepare(fast).fast_graph and gap(a, b) < 1e-4


class Rounded(torch.autograd.Function):
    """Straight-through rounding."""

    @staticmethod
    def forward(ctx, x):
        return (x * 64).round() / 64

    @staticmethod
    def backward(ctx, upstream):
        return upstream


def rounding():
    return Net(lambda s, x: s.body[6:](Rounded.apply(s.body[:6](x))), body=plain())


def hooked():
    net = plain()
    net[3].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0].clamp(min=0),))
    return net


def with_a_teacher():
    def flow(self, x):
        with torch.no_grad():
            advice = self.teacher(x)
        return self.body(x) + 0.2 * advice

    return Net(flow, body=plain(), teacher=plain(nn.Tanh))


def reversing():
    def flow(self, x):
        features = self.body[:6](x)
        if features.requires_grad:
            features.register_hook(torch.neg)
        return self.body[6:](features)

    return Net(flow, body=plain())


@pytest.mark.parametrize("make", [rounding, hooked, with_a_teacher, reversing])
def test_a_copy_with_another_gradient_does_not_serve(make):
    net = make()
    assert sped_up(plain()).fast_graph is not None and sped_up(net).fast_graph is None
    assert gap(saliency(net), own_gradient(net)) < 1e-5


def test_a_model_that_detaches_its_input_can_still_be_occluded():
    net = Net(lambda s, x: s.body(x.detach()), body=plain())
    sped_up(net)
    a, b = (xk.explain(n, IMAGES, "occlusion", target=1).attribution for n in (net, plain()))
    assert gap(a, b) < 1e-4


def scaled_by_a_global():
    return Net(lambda s, x: s.body(SCALE * x), body=plain()), lambda patch: patch(
        globals(), "SCALE", 3
    )


def scaled_by_a_closure():
    settings = {"scale": 1}
    net = Net(lambda s, x: s.body(settings["scale"] * x), body=plain())
    return net, lambda patch: patch(settings, "scale", 3)


def scaled_by_the_environment():
    import os

    net = Net(lambda s, x: s.body(float(os.getenv("XAIKIT_TEST_SCALE", 1)) * x), body=plain())
    return net, lambda patch: patch(os.environ, "XAIKIT_TEST_SCALE", "3")


def scaled_by_a_private_attribute():
    net = Net(lambda s, x: s.body(s._scale * x), body=plain(), _scale=1)
    return net, lambda patch: patch(vars(net), "_scale", 3)


def reloaded(replace):
    class Mine(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    def forward(self, x):
        return self[0](3 * x)

    return Mine(plain()), lambda patch: replace(Mine, forward)


@pytest.mark.parametrize(
    "make",
    [
        scaled_by_a_global,
        scaled_by_a_closure,
        scaled_by_the_environment,
        scaled_by_a_private_attribute,
        lambda: reloaded(lambda kind, new: setattr(kind, "forward", new)),
        lambda: reloaded(lambda kind, new: setattr(kind.forward, "__code__", new.__code__)),
    ],
)
def test_a_result_is_what_the_model_computes_now(make, monkeypatch):
    def through_the_graph(model, images, target):
        return xk.explainers.deeplift(model, images, target)

    names = ["saliency", "grad_cam_pp", "lrp_epsilon_plus", through_the_graph]
    net, change = make()
    model = sped_up(net)
    for name in names:
        xk.explain(net, IMAGES, name)
    assert model.fast_graph and prepare(net, model.shape) is model
    change(monkeypatch.setitem)
    now = Net(lambda s, x: s.body(3 * x), body=plain())
    for name in names:
        assert gap(*(xk.explain(n, IMAGES, name, target=1).attribution for n in (net, now))) < 1e-4


class Unreadable:
    def __reduce_ex__(self, protocol):
        pytest.fail("The data set was read.")


TRAINING_SET = Unreadable()


def test_data_that_the_models_other_methods_name_is_not_read():
    class Trained(nn.Sequential):
        def fit(self):
            return TRAINING_SET

    assert gap(saliency(Trained(plain())), own_gradient(plain())) < 1e-5


def test_a_patched_library_layer_is_noticed(monkeypatch):
    net = plain(nn.Tanh)
    sped_up(net)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.relu())
    assert gap(saliency(net), own_gradient(plain())) < 1e-5


def test_a_users_function_always_starts_from_the_model_as_it_is():
    def halving(model, images, target):
        model.net[8].weight.data /= 2
        return model.gradient(images, target)

    net = plain()
    sped_up(net)
    for _ in range(2):
        assert gap(xk.explain(net, IMAGES, halving, 1).attribution, own_gradient(net) / 2) < 1e-5


def test_a_model_that_needs_its_own_memory_order():
    net = seeded(
        lambda: Net(
            lambda s, x: s.head(s.body[:6](x).view(len(x), -1)),
            body=plain(),
            head=nn.Linear(128, 3),
        )
    )
    assert gap(saliency(net), own_gradient(net)) < 1e-5
    assert sped_up(net).fast_graph and gap(saliency(net), own_gradient(net)) < 1e-5
