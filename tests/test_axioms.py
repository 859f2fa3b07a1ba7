import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import GuidedBackprop, IntegratedGradients, LayerGradCam
from torch import nn

import xaikit as xk
from tests.nets import weights_digest
from tests.test_twins import convnet, mlp, trained_looking
from xaikit import toys
from xaikit.axioms import AXIOMS
from xaikit.core.randomness import global_seed, probe

X = torch.tensor([[3.0, 1.0]])
MAIN = ["sensitivity", "implementation_invariance", "completeness"]


def network(seed=0, activation=nn.ReLU):
    with global_seed(seed):
        return trained_looking(mlp(activation)).float(), 2 * torch.randn(4, 5)


def breaches(verdicts):
    assert (verdicts.tries > 0).all(), verdicts.reason.tolist()
    return list(verdicts.axiom[verdicts.violated])


def riemann(model, images, target, steps=8, end=1.0):
    """Integrated Gradients as a user would write it."""
    alphas = end * torch.arange(1, steps + 1).to(images) / steps
    mean = [
        model.gradient(alphas.view(-1, *[1] * x.ndim) * x, t).mean(0)
        for x, t in zip(images, target, strict=True)
    ]
    return images * torch.stack(mean)


# The paper's cases


@pytest.mark.parametrize(
    ("explainer", "on_f", "on_g"),
    [
        ("integrated_gradients(steps=512)", [1.5, -0.5], [1.5, -0.5]),
        ("deeplift", [1.5, -0.5], [2, -1]),
        ("input_x_gradient", [3, -1], [3, -1]),
        ("lrp_epsilon", [3, -1], [3, -1]),
    ],
)
def test_the_papers_two_networks(explainer, on_f, on_g):
    f, g = toys.network_f(), toys.network_g()
    for net, expected in (f, on_f), (g, on_g):
        found = xk.explain(net, X, explainer, target=1).attribution[0]
        assert found.tolist() == pytest.approx(expected, abs=1e-4)
    verdicts = xk.check_axioms(f, X, explainer, "implementation_invariance", twin=g)
    assert verdicts.violated.tolist() == [on_f != on_g]
    if on_f != on_g:
        assert verdicts.gap[0] == pytest.approx(1 / 3)  # |2 - 1.5| + |-1 + 0.5| of |2| + |-1|


def test_the_gradient_misses_a_saturated_input():
    explainers = ["saliency", "input_x_gradient", "integrated_gradients", "deeplift"]
    verdicts = xk.check_axioms(toys.saturating(), torch.tensor([[2.0]]), explainers, "sensitivity")
    assert verdicts.violated.tolist() == [True, True, False, False]
    found = verdicts.find("saliency")
    assert {name: x.item() for name, x in found.inputs.items()} == {"baseline": 0, "input": 2}
    assert "from 0 to 1" in found.story


def test_saturation_is_found_from_a_sample_that_is_not_saturated():
    x = torch.tensor([[0.8]])
    found = xk.check_axioms(toys.saturating(), x, "saliency", "sensitivity").find()
    assert found.inputs["input"] > 1


@pytest.mark.parametrize("explainer", ["guided_backprop", "deconvolution"])
def test_x2_gets_nothing_on_f(explainer):
    found = xk.check_axioms(toys.network_f(), X, explainer, "sensitivity").find()
    assert found.inputs["input"].tolist() == [[3, 1]]
    assert found.inputs["baseline"].tolist() == [[3, 0]]
    assert found.attributions["attribution"][0, 1] == 0


def test_deeplift_is_caught_on_f_without_being_given_g():
    verdicts = xk.check_axioms(toys.network_f(), X, "deeplift")
    assert breaches(verdicts) == ["implementation_invariance"]


def test_completeness_gaps_by_hand():
    verdicts = xk.check_axioms(
        toys.network_f(), X, ["saliency", "input_x_gradient"], "completeness"
    )
    assert verdicts.gap.tolist() == pytest.approx([1, 0.5])  # sums of 0 and 2, against 1


# What must not be convicted


@pytest.mark.parametrize("seed", range(6))
def test_integrated_gradients_passes_whoever_wrote_it(seed):
    net, x = network(seed, [nn.ReLU, nn.Tanh, nn.GELU][seed % 3])
    explainers = ["integrated_gradients", riemann, IntegratedGradients]
    assert breaches(xk.check_axioms(net, x, explainers, seed=seed, inputs=8)) == []


@pytest.mark.parametrize("baseline", ["blur", "mean", 0.3, probe(1, (1, 8, 12))])
def test_each_explainer_is_held_to_its_own_baseline(baseline):
    with global_seed(0):
        net, x = trained_looking(convnet()), torch.rand(2, 1, 8, 12)
    assert breaches(xk.check_axioms(net, x, "integrated_gradients", baseline=baseline)) == []
    deeplift = xk.configure("deeplift", baseline=baseline)
    assert breaches(xk.check_axioms(net, x, deeplift, ["sensitivity", "completeness"])) == []
    assert breaches(xk.check_axioms(net, x, riemann, "completeness", baseline=baseline))


def test_a_baseline_built_into_a_function_is_respected():
    def fixed(model, images, target):
        return riemann(model, images, target, steps=2000)

    x = torch.tensor([[3.0, 5.0]])  # f is 0 on the whole path, and 2 at (3, 0)
    assert breaches(xk.check_axioms(toys.network_f(), x, fixed, "sensitivity", target=1)) == []


@pytest.mark.parametrize("seed", range(2))
def test_a_function_that_hides_its_steps(shapes_model, seed):
    def hidden(model, images, target):
        return IntegratedGradients(model).attribute(images, target=target, n_steps=32)

    explainers = {"right": hidden, "wrong": lambda model, x, target: 0.8 * hidden(model, x, target)}
    verdicts = xk.check_axioms(shapes_model, xk.make_shapes(), explainers, "completeness", seed)
    assert verdicts.violated.tolist() == [False, True]
    assert verdicts.gap[0] > 0.001 and "`steps`" in verdicts.reason[0]


def test_a_function_that_is_undefined_on_the_baseline():
    def shares(model, images, target):
        return images / images.sum()

    assert breaches(xk.check_axioms(*network(), shares, "sensitivity")) == []


def test_features_with_their_own_normalisation():
    net, x = network()
    model = xk.wrap_model(net, mean=[1, 2, 3, 4, 5], std=[1, 2, 3, 4, 5])
    explainers = ["saliency", "deeplift", "lrp_epsilon"]
    assert breaches(xk.check_axioms(model, x, explainers, ["dummy", "symmetry"])) == []


@pytest.mark.parametrize("depth", [1, 5, 9])
def test_a_gap_on_a_finite_staircase_is_quadrature_error(depth):
    net, x = toys.staircase(depth), torch.ones(1, 1)
    verdicts = xk.check_axioms(net, x, "integrated_gradients(steps=3)", "completeness", inputs=1)
    assert verdicts.trials.gap[0] > 0.1
    assert breaches(verdicts) == [] and "quadrature" in verdicts.reason[0]


def test_a_ramp_that_every_step_misses_is_quadrature_error():
    ramps = toys.dense([[1], [1]], [-0.3, -0.3 - 1e-6])
    net = nn.Sequential(ramps, nn.ReLU(), toys.dense([[1e6, -1e6]], [0])).double()
    verdicts = xk.check_axioms(net, torch.ones(1, 1), "integrated_gradients", MAIN[::2], inputs=1)
    assert verdicts.gap.tolist() == pytest.approx([1, 1], abs=1e-3) and breaches(verdicts) == []


@pytest.mark.parametrize("seed", range(3))
def test_sampling_noise_is_not_a_breach_but_hides_none(seed):
    random = np.random.default_rng(seed)  # not seeded by the input: no two calls agree

    def expected_gradients(model, images, target, scale=1.0):
        alphas = torch.from_numpy(random.random((4, 1))).to(images)
        return scale * images * model.gradient(alphas * images, target).mean(0)

    net, x = network(seed)
    verdicts = xk.check_axioms(net, x, expected_gradients, seed=seed, inputs=2)
    assert verdicts.gap.max() > 0.05 and breaches(verdicts) == []
    tripled = xk.configure(expected_gradients, scale=3.0)
    assert breaches(xk.check_axioms(net, x, tripled, "completeness", seed, inputs=4))


def test_noise_seeded_by_the_image_is_not_a_breach(shapes_model, shapes):
    verdicts = xk.check_axioms(shapes_model, shapes, ["random", "rise(masks=16)"], "symmetry", 0)
    assert (verdicts.gap > 0.3).all() and breaches(verdicts) == []


def test_ties_and_kinks_are_not_a_breach(shapes_model):
    flat = torch.full((1, 3, 64, 64), 0.5)
    flat[..., 20:40, 20:40] = 1
    assert breaches(xk.check_axioms(shapes_model, flat, "saliency", MAIN[1])) == []
    on_the_kink = torch.tensor([[1.0]])
    verdicts = xk.check_axioms(toys.saturating(), on_the_kink, "saliency", MAIN[1], inputs=1)
    assert verdicts.gap[0] == 1 and breaches(verdicts) == []


def test_rule_based_relevance_stands_for_the_logit():
    with global_seed(0):
        net = nn.Sequential(nn.Linear(5, 9, False), nn.ReLU(), nn.Linear(9, 3, False))
    assert breaches(xk.check_axioms(net, 5 * probe(4, (5,)), "lrp_epsilon", list(AXIOMS)[2:])) == []


# Planted bugs


def deaf_to_x1(model, images, target, steps=32):
    return riemann(model, images, target, steps) * (torch.arange(5).to(images) > 0)


def reads_the_weights(model, images, target):
    return model.gradient(images, target) * sum(w.abs().sum() for w in model.parameters())


def stops_short(model, images, target, steps=32):
    return riemann(model, images, target, steps, end=0.9)


def leaks(model, images, target):
    return model.gradient(images, target) + 1e-4


def drops_the_sign(model, images, target):
    return model.gradient(images, target).abs()


def one_feature_at_a_time(model, images, target):
    corners = images * images.new_ones(6, 5).tril(-1)
    return model.logit(corners, target).diff()[None]


BUGS = {"sensitivity": deaf_to_x1, "implementation_invariance": reads_the_weights}
BUGS |= {"completeness": stops_short, "dummy": leaks, "linearity": drops_the_sign}
BUGS |= {"symmetry": one_feature_at_a_time}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("axiom", "bug"), BUGS.items())
def test_a_planted_bug_is_found_replayed_and_drawn(axiom, bug, seed):
    verdicts = xk.check_axioms(*network(seed), [bug, "integrated_gradients"], axiom, seed)
    assert verdicts.violated.tolist() == [True, False]
    assert verdicts.counterexample[1] is None
    found = verdicts.find(bug.__name__, axiom)
    assert found.replay() == pytest.approx(verdicts.gap[0]) and found.gap > 0
    assert len(found.draw().axes) == 3 and found.draw().picture().width > 500


def test_a_path_along_the_axes_breaks_symmetry_alone():
    assert breaches(xk.check_axioms(*network(), one_feature_at_a_time)) == ["symmetry"]


def test_a_bug_of_five_per_cent_is_told_from_quadrature_error(shapes_model, shapes):
    def short(model, images, target, steps=8):
        return 0.95 * riemann(model, images, target, steps)

    verdicts = xk.check_axioms(shapes_model, shapes, [riemann, short], "completeness", inputs=1)
    assert verdicts.violated.tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
def test_an_explainer_that_hooks_modules_depends_on_the_spelling():
    verdicts = xk.check_axioms(*network(), GuidedBackprop, [MAIN[1], "linearity"], inputs=2)
    assert breaches(verdicts) == [MAIN[1], "linearity"]
    assert verdicts.trials.set_index("trial").gap["rebuilt from its graph"] > 0.1


# Real networks


@pytest.mark.parametrize("seed", range(3))
def test_on_shapes(shapes_model, seed):
    explainers = ["saliency", "lrp_epsilon_plus", "integrated_gradients"]
    verdicts = xk.check_axioms(shapes_model, xk.make_shapes(200), explainers, MAIN, seed)
    found = {name: breaches(part) for name, part in verdicts.groupby("explainer")}
    assert "completeness" in found["saliency"] and MAIN[1] not in found["saliency"]
    assert MAIN[1] in found["lrp_epsilon_plus"]
    assert found["integrated_gradients"] == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_on_resnet18(resnet18, seed):
    explainers = ["saliency", "lrp_epsilon_plus", "integrated_gradients"]
    verdicts = xk.check_axioms(resnet18, xk.load_samples(), explainers, MAIN, seed, inputs=1)
    found = {name: breaches(part) for name, part in verdicts.groupby("explainer")}
    assert "completeness" in found["saliency"] and MAIN[1] not in found["saliency"]
    assert MAIN[1] in found["lrp_epsilon_plus"]
    assert found["integrated_gradients"] == []


@pytest.mark.parametrize("explainer", ["grad_cam", "grad_cam(layer='stage3')"])
def test_counterexamples_on_images_hold_up(shapes_model, shapes, explainer):
    verdicts = xk.check_axioms(shapes_model, shapes, explainer)
    assert breaches(verdicts) == [axiom for axiom in AXIOMS if axiom != MAIN[1]]
    found = verdicts.find(axiom="sensitivity")
    x, start = found.inputs["input"], found.inputs["baseline"]
    patch = (x != start).any(1, keepdim=True)
    assert 0 < patch.sum() <= 64
    assert (shapes_model(x) - shapes_model(start))[0, found.target].abs() > 1e-3
    assert not xk.explain(shapes_model, x, explainer, found.target).attribution[patch].any()
    for found in verdicts.counterexample.dropna():
        assert found._repr_mimebundle_()[0]["image/png"].startswith(b"\x89PNG")


# The call and its result


def test_the_table_and_its_matrix():
    explainers = {"<b>$x$": "saliency", "cam": "grad_cam"}
    verdicts = xk.check_axioms(toys.network_f(), X, explainers)
    assert " ".join(verdicts) == "explainer axiom violated verdict gap tries reason counterexample"
    assert len(verdicts) == 12 and verdicts.violated.dtype == bool
    matrix = verdicts.readable()
    assert matrix.shape == (2, 6)
    assert matrix.loc["<b>$x$", "completeness"] == "✗ violated (gap 100%)"
    assert matrix.loc["<b>$x$", "symmetry"] == "no counterexample in 16 tries"
    assert set(matrix.loc["cam"]) == {"not applicable"} and "needs images" in verdicts.reason[11]
    assert "&lt;b&gt;" in verdicts._repr_html_() and "<b>" not in verdicts._repr_html_()
    assert verdicts[verdicts.violated].readable().shape == (1, 2)
    assert "reason" in repr(verdicts[["explainer", "reason"]])
    with pytest.raises(xk.XaikitError, match="no counterexample for 'cam'"):
        verdicts.find("cam")
    with pytest.raises(xk.XaikitError, match="Did you mean 'completeness'"):
        verdicts.find(axiom="completness")


def test_results_are_seeded_and_nothing_of_the_users_changes():
    net, x = network()
    net.train()
    before = weights_digest(net), x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        a, b, c = (xk.check_axioms(net, x, "deeplift", seed=seed).trials for seed in (0, 0, 1))
    pd.testing.assert_frame_equal(a, b)
    assert not a.equals(c)
    assert weights_digest(net) == before[0] and net.training
    assert torch.equal(x, before[1]) and torch.equal(torch.get_rng_state(), before[2])


def test_the_work_does_not_grow_with_the_samples(shapes_model):
    verdicts = xk.check_axioms(shapes_model, xk.make_shapes(100_000), "saliency", "completeness")
    assert verdicts.tries[0] == verdicts.trials.image.nunique() == 6


def test_each_image_keeps_its_target():
    net, x = network()
    found = xk.check_axioms(
        net, x, "saliency", "completeness", target=[2, 0, 1, 2], inputs=1
    ).find()
    assert found.target == [2, 0, 1, 2][int(found.image)]
    assert torch.equal(found.inputs["input"][0], x[int(found.image)])


def test_a_model_that_cannot_be_traced_gets_all_but_twins():
    class Branching(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x if x.sum() < 1e9 else -x)}

    net, x = network()
    verdicts = xk.check_axioms(Branching(*net), x, "integrated_gradients", inputs=4)
    assert list(verdicts.axiom[verdicts.tries == 0]) == [MAIN[1]] and not verdicts.violated.any()
    assert "twin=" in verdicts.reason[1]
    assert breaches(xk.check_axioms(Branching(*net), x, "saliency", MAIN[1], twin=net)) == []


def test_what_cannot_be_tried_is_never_a_pass():
    explainers = {"stored": X, "nan": lambda model, images, target: images * torch.nan}
    assert set(xk.check_axioms(toys.network_f(), X, explainers).verdict) == {"not applicable"}
    constant = xk.check_axioms(toys.dense([[0]], [1]), X[:, :1], "saliency", list(AXIOMS)[::5])
    assert set(constant.verdict) == {"not applicable"}


def test_a_layer_keeps_its_name_in_the_rewired_models(shapes_model, shapes):
    theirs = xk.configure(LayerGradCam, layer="stage3", relu_attributions=True)
    job = ([theirs, "grad_cam(layer='stage3')"], ["dummy", "linearity", "symmetry"])
    gaps = xk.check_axioms(shapes_model, shapes, *job, inputs=1).gap.tolist()
    assert gaps[:3] == pytest.approx(gaps[3:], abs=1e-3) and min(gaps) > 0


def test_a_fault_in_the_users_function_is_raised():
    with pytest.raises(AttributeError, match="gradeint"):
        xk.check_axioms(toys.network_f(), X, lambda model, x, target: model.gradeint(x, target))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"twin": toys.dense([[1, -1]], [-1])}, "outputs differ"),  # equal to f at (3, 1) only
        ({"twin": toys.dense([[1, 0]] * 3, [0] * 3)}, "3 classes"),
        ({"axioms": ["completness"]}, "Did you mean 'completeness'"),
        ({"axioms": []}, "at least one"),
        ({"inputs": 10**6}, "from 1 to 256"),
        ({"seed": -1}, "seed must be"),
        ({"seed": None}, "seed must be"),
        ({"baseline": "blck"}, "Did you mean 'black'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(xk.XaikitError, match=message):
        xk.check_axioms(toys.network_f(), X, "saliency", **options)
