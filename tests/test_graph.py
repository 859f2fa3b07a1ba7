"""Capturing a network's graph, and the table of operations."""

import copy
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import xaikit as xk
from tests.nets import Net, gap, plain, random, seeded
from xaikit.axioms import make_twins
from xaikit.graph import layers
from xaikit.graph.exporting import BATCH
from xaikit.graph.operations import ENTRIES, TABLE, operation
from xaikit.graph.spelling import spelled_out
from xaikit.graph.walk import run
from xaikit.model.cache import prepare

IMAGES = random(3, 3, 16, 16)
RULED = ["deeplift", "lrp_epsilon", "lrp_epsilon_plus", "lrp_alpha2_beta1", "lrp_gamma"]


def assert_same(net, twin, names=RULED):
    for name in names:
        a, b = (xk.explain(n, IMAGES, name, target=1).attribution for n in (net, twin))
        assert gap(a, b) < 1e-4, name


def assert_graph_is_the_model(net, shape, tolerance=1e-4):
    """On batch sizes that it was neither captured nor checked with."""
    model = prepare(net, shape)
    for count in (1, 3):
        images = model.as_input(random(count, *shape, seed=count))
        assert gap(run(model.graph, model.graph_input(images)), model(images)) < tolerance
    return [operation(node) for node in model.graph.nodes]


def with_middle(middle, **more):
    """`plain`, with something done to its last feature maps."""
    return seeded(
        lambda: Net(lambda s, x: s.body[6:](middle(s, s.body[:6](x))), body=plain(), **more)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["vit_b_32", "swin_t", "timm/convit_tiny", "timm/mvitv2_tiny", "timm/swinv2_tiny_window8_256"]
    + ["timm/xcit_nano_12_p8_224"],
)
def test_transformers_get_a_graph(name):
    create = timm.create_model if "/" in name else torchvision.models.get_model
    net = seeded(lambda: create(name.split("/")[-1]))
    if name == "vit_b_32":  # its head starts at zero
        net.heads.head.weight.data = random(1000, 768) - 0.5
    side = 256 if "256" in name else 224
    assert "Linear" in assert_graph_is_the_model(net, (3, side, side))
    relevance = xk.explain(net, random(1, 3, side, side), "lrp_epsilon", target=0).attribution
    assert relevance.isfinite().all() and relevance.any()


def test_multihead_attention_is_opened():
    def flow(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens, tokens)[0].mean(1)

    def make():
        attention = nn.MultiheadAttention(8, 2, batch_first=True)
        return Net(flow, patches=nn.Conv2d(3, 8, 4, 4), attention=attention)

    operations = assert_graph_is_the_model(seeded(make), (3, 16, 16))
    assert operations.count("Linear") == 2 and "softmax" in operations


@pytest.mark.parametrize(
    "middle",
    [
        lambda s, x: x.view(len(x), 8, -1).view(x.shape),
        lambda s, x: x.reshape(len(x) * 2, 4, 4, 4).reshape(len(x), 8, 4, 4),
        lambda s, x: torch.cat([x, x]).split(len(x))[1],
        lambda s, x: x + torch.zeros(x.shape[0], 1, 1, 1, device=x.device),
        lambda s, x: x.flatten(2).view_as(x).to(x.dtype).contiguous(),
        lambda s, x: x.repeat(1, 43, 1, 1).view(x.shape[0], 43, 8, 4, 4).mean(1),
        lambda s, x: torch.cat([x, x[:1]])[: x.shape[0] + 1][:-1],
        lambda s, x: x[torch.arange(len(x))],
        lambda s, x: F.dropout2d(x, training=s.training),
    ],
)
def test_the_batch_size_is_not_written_into_the_graph(middle):
    net = with_middle(middle)
    assert_graph_is_the_model(net, (3, 16, 16))
    assert_same(net, plain(), ["deeplift"])


@pytest.mark.parametrize("cap", [lambda x: x.clamp(max=86), lambda x: F.hardtanh(x, 0, 430)])
def test_a_value_is_not_taken_for_the_batch_size(cap):
    net = with_middle(lambda s, x: cap(x))
    model = prepare(net, (3, 16, 16))
    bright = model.as_input(1000 * IMAGES[:1])  # far above what the graph was checked with
    assert gap(run(model.graph, model.graph_input(bright)), model(bright)) < 1e-4


def test_a_model_with_as_many_classes_as_the_exported_batch_has_images():
    head = seeded(lambda: nn.Linear(8, BATCH))
    net = Net(
        lambda s, x: s.head(s.body(x).mean((2, 3))).view(-1, BATCH), body=plain()[:6], head=head
    )
    assert_graph_is_the_model(net, (3, 16, 16))


@pytest.mark.parametrize(
    ("odd", "usual"),
    [
        (lambda a, b: torch.add(a, b, alpha=-1), lambda a, b: a - b),
        (lambda a, b: torch.sub(a, other=b), lambda a, b: a - b),
        (lambda a, b: torch.mul(a, other=b.sigmoid()), lambda a, b: a * b.sigmoid()),
        (
            lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid().expand_as(a),
            lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
        ),
        (lambda a, b: torch.concat(tensors=[a[:, :4], b[:, 4:]], axis=1), None),
    ],
)
def test_every_spelling_of_an_operation_is_the_plain_one(odd, usual):
    def joined(join):
        b, after = seeded(lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)))
        return with_middle(lambda s, x: s.after(join(x, s.b(x).relu())), b=b, after=after)

    usual = usual or (lambda a, b: torch.cat([a[:, :4], b[:, 4:]], 1))
    assert_same(joined(odd), joined(usual))


def test_a_frozen_backbone_under_no_grad_is_opened():
    def flow(self, x):
        with torch.no_grad():
            features = self.body[:6](self.norm(x))
        return self.body[6:](features)

    norm = seeded(lambda: nn.BatchNorm2d(3))
    net = Net(flow, norm=norm, body=plain())
    assert_same(net, nn.Sequential(norm, plain()), [*RULED, "grad_cam_pp"])
    assert xk.canonize(net, IMAGES).report.fold.tolist() == ["before layer"]


def under_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        x = self.body[:3](x)
        with torch.no_grad():
            offset = 0 * self.body[3].bias
        x = self.body[3:6](x) + offset[:, None, None]
    return self.body[6:](x)


def with_checkpoints(self, x):
    return self.body[6:](torch.utils.checkpoint.checkpoint(self.body[:6], x, use_reentrant=False))


def filled_in(self, x):
    features, joined = self.body[:6](x), x.new_zeros(x.shape[0], 8, 4, 4)
    joined[:, :3], joined[:, 3:] = features[:, :3], features[:, 3:]
    return self.body[6:](joined)


@pytest.mark.parametrize("flow", [under_autocast, with_checkpoints, filled_in])
def test_other_ways_to_run_the_same_layers(flow):
    names = ["saliency", "guided_backprop", "deeplift", "lrp_epsilon_plus"]
    assert_same(Net(flow, body=plain().double()), plain().double(), names)


def test_a_failed_export_prints_nothing(capfd, caplog):
    net = Net(lambda s, x: s.body(x if x.max() < 9 else x / 255), body=plain())
    with pytest.raises(xk.NotApplicable, match="branches on the values"):
        xk.explain(net, IMAGES, "lrp_epsilon")
    assert capfd.readouterr() == ("", "") and all(r.levelname == "DEBUG" for r in caplog.records)


def test_timms_frozen_batch_norm_is_folded():
    net = seeded(lambda: timm.models.DenseNet(growth_rate=4, block_config=(1, 1), num_classes=3))
    frozen = copy.deepcopy(net)
    timm.utils.freeze(frozen)
    usual, found = (xk.canonize(n.eval(), IMAGES) for n in (net, frozen))
    assert len(found.report) == 7 and found.report.equals(usual.report)
    assert_same(found, usual, ["lrp_epsilon_plus"])


@pytest.mark.parametrize("name", RULED)
@pytest.mark.parametrize(
    ("middle", "called"),
    [
        (lambda s, x: x.cumprod(1), "cumprod"),
        (lambda s, x: s.shrink(x), "softshrink in shrink"),
        (lambda s, x: x / x.max().item(), "div"),
    ],
)
def test_an_unknown_operation_raises(middle, called, name):
    with pytest.raises(xk.NotApplicable, match=f"no propagation rule for {called}"):
        xk.explain(with_middle(middle, shrink=nn.Softshrink(0.01)), IMAGES, name)


def test_an_unknown_operation_stops_a_fold():
    net = with_middle(lambda s, x: s.norm(x).cumprod(1), norm=nn.BatchNorm2d(8))
    assert xk.canonize(net, IMAGES).report.reason[0].endswith("it feeds cumprod")


def test_padding_with_zeros_stops_a_fold_however_it_is_written():
    for pad in (F.pad, torch.constant_pad_nd):
        net = with_middle(lambda s, x, pad=pad: pad(s.norm(x), [1] * 4), norm=nn.BatchNorm2d(8))
        assert xk.canonize(net, IMAGES).report.fold.tolist() == ["left"]


def test_padding_with_a_negative_value_keeps_its_share_of_relevance():
    """The padding contributes -2 * -1 and the pixel 1 * 3, so z+ gives the pixel 3 / 5."""
    layer = seeded(lambda: nn.Conv2d(1, 2, (1, 2), bias=False))
    layer.weight.data[0] = torch.tensor([-1.0, 3.0])
    net = Net(lambda s, x: s.layer(F.pad(x.relu(), (1, 0), value=-2)).flatten(1), layer=layer)
    found = xk.explain(net, torch.ones(1, 1, 1, 1), "lrp_epsilon_plus", target=0)
    assert found.attribution.item() == pytest.approx(3 / 5, abs=1e-5)


@pytest.mark.parametrize("order", [2, "fro", None])
def test_a_matrix_norm_keeps_its_value_when_it_is_spelled_out(order):
    net = with_middle(lambda s, x: x / (1 + torch.linalg.norm(x, order, (2, 3), keepdim=True)))
    model = prepare(net, (3, 16, 16))
    inputs = model.graph_input(model.example)
    assert gap(run(spelled_out(model.graph, inputs), inputs), model(model.example)) < 1e-5


def test_a_layer_put_into_a_canonized_model_is_not_taken_for_a_reshape():
    net = xk.canonize(plain(), IMAGES)
    xk.explain(net, IMAGES, "lrp_epsilon")
    setattr(net, "1", nn.Softshrink(0.01))
    with pytest.raises(xk.NotApplicable, match="softshrink"):
        xk.explain(net, IMAGES, "lrp_epsilon")


def test_the_table_names_each_operation_once_and_only_real_ones():
    assert sum(len(names.split()) for names in TABLE.values()) == len(ENTRIES)
    python = SimpleNamespace(getitem=0, getattr=0, Formula=0, requires_grad=0)
    for name in ENTRIES:
        homes = (torch.ops.aten, nn, layers, F, python)
        assert any(hasattr(home, n) for home in homes for n in (name, f"_{name}")), name


def test_canonized_models_and_twins_carry_their_graph(exports, shapes):
    model = xk.load_model()
    canonized = xk.canonize(model)
    twins = make_twins(model)
    assert len(exports) == 2
    for net in (canonized, copy.deepcopy(canonized), xk.canonize(canonized), *twins.values()):
        assert xk.explain(net, shapes, "lrp_epsilon_plus").attribution.any()
    assert len(exports) == 2


def test_a_canonized_model_inside_another_keeps_its_layers():
    def make():
        return nn.Sequential(nn.Tanh(), nn.BatchNorm2d(3), nn.ReLU(), plain())

    canonized = xk.canonize(seeded(make), IMAGES)
    assert canonized.report.fold.tolist() == ["through ReLU"]
    assert_same(nn.Sequential(canonized, nn.Softmax(1)), canonized)


def test_a_canonized_model_refuses_only_the_sizes_at_which_it_is_wrong(tmp_path):
    asks = with_middle(lambda s, x: x * (x.shape[2] // 3))
    canonized = xk.canonize(asks, IMAGES)
    assert gap(canonized(random(1, 3, 12, 40)), asks(random(1, 3, 12, 40))) < 1e-5
    with pytest.raises(xk.XaikitError, match="another input size.*example=inputs"):
        xk.explain(canonized, random(1, 3, 32, 32))
    torch.save(canonized, tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt", weights_only=False)
    assert torch.equal(loaded(random(1, 3, 12, 40)), canonized(random(1, 3, 12, 40)))
    with pytest.raises(xk.XaikitError, match="another input size"):
        loaded(random(1, 3, 32, 32))
