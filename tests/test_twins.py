import pytest
import torch
from torch import nn
from torchvision.models import DenseNet
from torchvision.models.resnet import BasicBlock

import xaikit as xk
from tests.nets import weights_digest
from xaikit import toys
from xaikit.axioms import make_twins
from xaikit.axioms.twins import REWRITES
from xaikit.core.randomness import global_seed, probe
from xaikit.graph.operations import operation
from xaikit.model.cache import prepare


def trained_looking(net):
    """A fresh BatchNorm is nearly the identity, and would hide a wrong rewrite."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.running_mean, layer.weight.data, layer.bias.data):
                values.normal_()
            layer.running_var.uniform_(0.5, 2)
            layer.weight.data[0] = 0
    return net.double().eval()


def mlp(activation=nn.ReLU):
    layers = [nn.Linear(5, 9), nn.BatchNorm1d(9), activation(), nn.Linear(9, 7), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(7, 3))


def convnet():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 3 * 5, 3), nn.Softmax(1))


def residual():
    body = [nn.Conv2d(3, 6, 3, groups=3), BasicBlock(6, 6), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(6, 1))


NETWORKS = {
    "mlp": (mlp, (5,)),
    "tanh": (lambda: mlp(nn.Tanh), (5,)),
    "convnet": (convnet, (1, 8, 12)),
    "residual": (residual, (3, 8, 8)),
    "densenet": (lambda: DenseNet(4, (2, 2), 8, 2, num_classes=3), (3, 32, 32)),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NETWORKS)
def test_every_rewrite_keeps_outputs_and_gradients_on_unseen_inputs(name, seed):
    make, shape = NETWORKS[name]
    with global_seed(seed):
        net, unseen = trained_looking(make()), 3 * torch.randn(8, *shape).double()
    before, model = weights_digest(net), prepare(net, shape)
    twins, target = make_twins(net, probe(2, shape), seed), torch.tensor([1])
    assert list(twins) == list(REWRITES)
    for twin in twins.values():
        torch.testing.assert_close(twin(unseen), model(unseen))
        torch.testing.assert_close(twin.gradient(unseen, target), model.gradient(unseen, target))
    assert weights_digest(net) == before


def test_twins_stay_different_as_graphs_and_take_no_fast_path(shapes_model):
    def signature(runner):
        layers = [node.meta.get("layer") for node in runner.graph.nodes]
        weights = [weights_digest(layer) for layer in layers if isinstance(layer, nn.Module)]
        return tuple(map(operation, runner.graph.nodes)), tuple(weights)

    twins = make_twins(shapes_model).values()
    assert len({signature(runner) for runner in (prepare(shapes_model), *twins)}) == 7
    assert all(twin.fast_graph is None for twin in twins)


def test_twins_keep_layer_names(shapes_model, shapes):
    expected = xk.explain(shapes_model, shapes, "grad_cam", layer="stage3").attribution
    for twin in make_twins(shapes_model).values():
        found = xk.explain(twin, shapes, "grad_cam", layer="stage3").attribution
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_a_rewrite_with_nothing_to_change_is_left_out():
    assert list(make_twins(toys.dense([[1, 2]], [0]))) == ["layers split"]


def test_the_seed_decides_the_twin():
    a, b, c = (make_twins(toys.network_f(), seed=seed)["layers split"] for seed in (0, 0, 1))
    assert weights_digest(a) == weights_digest(b) != weights_digest(c)


def test_a_rewrite_that_changes_the_function_is_left_out(monkeypatch):
    def wrong(graph, random):
        next(n for n in graph.nodes if "layer" in n.meta).meta["layer"] = toys.dense([[-2]], [1])

    monkeypatch.setitem(REWRITES, "wrong", wrong)
    assert "wrong" not in make_twins(toys.saturating())


def test_the_toys_compute_their_formulas():
    x = 8 * probe(500, (2,)) - 4
    x1, x2 = x.split(1, 1)
    torch.testing.assert_close(toys.saturating()(x1), x1.clamp(max=1))
    for net in (toys.network_f(), toys.network_g()):
        torch.testing.assert_close(net(x), (x1.relu() - 1 - x2.relu()).relu())


def test_the_staircase_has_cantors_values():
    x = torch.tensor([[-1, 0, 1 / 9, 2 / 9, 1 / 3, 0.5, 7 / 9, 1, 2]], dtype=torch.float64).T
    for depth in (2, 9):
        expected = [0, 0, 0.25, 0.25, 0.5, 0.5, 0.75, 1, 1]
        assert toys.staircase(depth)(x).flatten().tolist() == pytest.approx(expected, abs=1e-9)
    with pytest.raises(xk.XaikitError, match="from 0 to 12"):
        toys.staircase(40)
