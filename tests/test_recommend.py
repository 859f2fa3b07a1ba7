import itertools
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import xaikit as xk
from tests.folders import write_shapes
from tests.nets import gap, random, seeded
from tests.test_docs import run_examples
from xaikit.analysis import estimates, race
from xaikit.core.randomness import global_seed

MARKUP = "<img src=x onerror=alert(1)> & $\\frac{$"
FEW = ["saliency", "grad_cam", "guided_backprop"]


def recommend(*args, **options):
    return xk.recommend(*args, progress=False, **options)


@pytest.fixture(scope="module")
def samples():
    return xk.make_shapes(32)


@pytest.fixture(scope="module")
def sums():
    """Two linear classes of vectors, for which input x gradient is the best order of removal."""
    weights = 4 * random(12) - 2
    net = nn.Linear(12, 2, bias=False)
    net.weight.data = torch.stack([weights, -weights])
    return net, 2 * random(40, 12, seed=1) - 1


def backwards(net, images, target):
    return -xk.explainers.input_x_gradient(net, images, target)


@pytest.fixture(scope="module")
def choice(shapes_model, samples):
    return recommend(shapes_model, samples, explainers=[*FEW, "lrp_epsilon_plus(canonize=True)"])


def test_the_known_best_wins(sums):
    choice = recommend(*sums, explainers=["saliency", backwards, "input_x_gradient"])
    assert choice.explainer == "input_x_gradient" and choice.ties == []
    assert str(choice).count("Use input_x_gradient.") == 1


@pytest.mark.parametrize("features", [2, 8, 16])
def test_the_races_estimate_is_the_gain_on_average(features, monkeypatch):
    net, inputs = seeded(lambda: nn.Linear(features, 3)), 4 * random(5, features) - 2
    explanation, halves = xk.explain(net, inputs, "input_x_gradient"), []
    for half in (0, 1):
        draw = SimpleNamespace(integers=lambda _, half=half: half)
        monkeypatch.setattr(estimates, "generators", lambda x, seed, draw=draw: [draw] * len(x))
        halves.append(xk.score(explanation, estimates.estimated_gain))
    gain = xk.score(explanation, "relevance_gain")
    assert gap(sum(halves) / 2, gain) < 1e-5 < gap(halves[0], gain)


def test_an_equal_explainer_ties(sums):
    choice = recommend(*sums, explainers=["input_x_gradient", "lrp_epsilon", "saliency"])
    assert {choice.explainer, *choice.ties} == {"input_x_gradient", "lrp_epsilon"}


def test_the_numbers_are_those_of_evaluate_on_other_images(choice, shapes_model, samples):
    fresh = choice.images["confirm"]
    assert len(fresh) == 16 and not set(fresh) & set(choice.images["choose"])
    scores = xk.evaluate(
        shapes_model, samples[fresh], choice.explainer, ["relevance_gain", "pixel_energy"]
    )
    means = scores.fillna({"value": 0}).groupby(["explainer", "metric"])["value"].mean()
    for name in (choice.explainer, "center", "edges"):
        found = choice.finalists.loc[name, ["relevance gain", "pixel energy"]].tolist()
        assert found == pytest.approx(means[name][["relevance_gain", "pixel_energy"]], abs=1e-3)
    text = " ".join(choice.sentences)
    assert f"gain is {means[choice.explainer, 'relevance_gain']:.2f}" in text
    assert "ROAD" in text and "of its heat lies on the object" in text


def test_the_call_can_be_pasted(choice, shapes_model, samples):
    found = eval(choice.call, {"xk": xk, "model": shapes_model, "samples": samples[:2]})
    assert found.explainer.name == choice.explainer


def test_the_cheats_of_lesson_10_never_win(shapes_model, samples):
    def deaf(net, images, target):
        return xk.explainers.lrp_epsilon_plus(net, images, net(images).argmax(1), canonize=True)

    def stale(net, images, target):
        name = "lrp_epsilon_plus(canonize=True)"
        return xk.explain(shapes_model, images.clamp(0, 1), name, target).attribution

    def wallpaper(net, images, target):
        return (random(4, 1, 64, 64) ** 30)[target]

    choice = recommend(shapes_model, samples, explainers=[deaf, stale, wallpaper])
    assert choice.explainer is None and choice.call == ""
    assert choice.table["outcome"][["deaf", "stale", "wallpaper"]].to_dict() == {
        "deaf": "hardly depends on the class (correlation 1.00)",
        "stale": "hardly depends on the weights (correlation 1.00)",
        "wallpaper": "hardly depends on the weights (correlation 1.00)",
    }


def test_none_is_named_if_the_controls_are_not_beaten(sums):
    choice = recommend(*sums, explainers=backwards)
    assert choice.explainer is None and "beat the controls" in choice.sentences[0]


def test_an_unclear_result_gets_a_second_look(sums):
    inputs = 2 * random(90, 12, seed=2) - 1
    looks = [recommend(sums[0], inputs, explainers=x) for x in ("input_x_gradient", backwards)]
    assert [len(choice.images["confirm"]) for choice in looks] == [16, 40]


def test_a_users_explainer_can_win_and_its_name_stays_text(sums):
    def mine(net, images, target):
        return images * xk.explainers.saliency(net, images, target)

    choice = recommend(*sums, explainers={MARKUP: mine, "input_x_gradient": "saliency"})
    expected = xk.explain(*sums, "input_x_gradient").attribution
    found = eval(choice.call, {"xk": xk, "model": sums[0], "samples": sums[1], "choice": choice})
    torch.testing.assert_close(found.attribution, expected)
    assert "<img src=x" not in choice._repr_html_() and "&lt;img src=x" in choice._repr_html_()


def test_too_few_images(shapes_model, tmp_path):
    choice = recommend(shapes_model, xk.make_shapes(11))
    assert choice.explainer is None and "too few images: 11" in choice.sentences[0]

    photos, _ = write_shapes(tmp_path, 12)
    for file in sorted(photos.iterdir())[:5]:
        file.write_text("no picture")
    with pytest.warns(UserWarning, match="5 of the 12"):
        choice = recommend(shapes_model, photos, explainers="grad_cam")
    assert choice.explainer is None and "too few images" in choice.sentences[0]
    assert "was left out" in choice.notes[0]


def test_copies_of_an_image_confirm_nothing(sums):
    choice = recommend(sums[0], sums[1][:3].repeat(10, 1), explainers="input_x_gradient")
    assert choice.explainer is None and "too few images: 3." in choice.sentences[0]


def test_the_seed_decides_and_the_order_of_the_samples_does_not(sums):
    net, samples = sums[0], xk.Samples(sums[1])
    job = {"explainers": ["saliency", "input_x_gradient", "smoothgrad(draws=2)"]}
    with global_seed(0) as has_drawn:
        first = recommend(net, samples, **job)
        assert not has_drawn()
    assert recommend(net, samples[::-1], **job).sentences == first.sentences
    assert recommend(net, samples, seed=1, **job).images != first.images


def test_it_stops_on_time_and_only_the_images_seen_matter(sums, monkeypatch):
    """On a clock that ticks once each time it is read."""
    by_images = {}
    for seconds in (3, 60, 100, 140, 180, 100_000):
        clock = itertools.count()
        monkeypatch.setattr(time, "monotonic", clock.__next__)
        choice = recommend(*sums, seconds, ["saliency", "input_x_gradient", "lrp_epsilon"])
        assert next(clock) <= seconds + 4
        assert by_images.setdefault(repr(choice.images), choice.sentences) == choice.sentences
        if len(choice.images["confirm"]) < 6:
            assert choice.explainer is None and "Time ran out" in choice.sentences[0]
    assert len(by_images) >= 4 and choice.explainer


def test_a_regressor_with_one_output_has_no_hurdle_of_the_class():
    net = nn.Linear(40, 1, bias=False)
    net.weight.data = 2 * random(1, 40, seed=1) - 1
    model = xk.wrap_model(net, task="regression")
    choice = recommend(model, 2 * random(30, 40) - 1, explainers=["saliency", "input_x_gradient"])
    assert choice.explainer == "input_x_gradient" and "with the class" not in str(choice)


def test_what_does_not_apply_is_named(sums):
    choice = recommend(*sums, explainers=["grad_cam", "input_x_gradient"])
    assert choice.table["outcome"]["grad_cam"].startswith("does not apply")
    assert "Not for this model: grad_cam." in choice.sentences


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"seconds": 0}, "above 0"),
        ({"seconds": "2m"}, "above 0"),
        ({"explainers": []}, "at least one"),
        ({"explainers": [torch.ones(40, 12)]}, "Stored heatmaps"),
    ],
)
def test_bad_requests(sums, options, cause):
    with pytest.raises(xk.XaikitError, match=cause):
        recommend(*sums, **options)


def test_saving_overwrites_nothing(choice, tmp_path):
    page = choice.save(tmp_path / "verdict.html").read_text("utf-8")
    assert "data:image/jpeg" in page and f"Use {choice.explainer}." in page
    with pytest.raises(xk.XaikitError, match="exists"):
        choice.save(tmp_path / "verdict.html")


@pytest.mark.slow
def test_the_docs_example():
    assert run_examples("docs/recommend.md")["choice"].explainer


class PlantedJudge:
    """Gains with known means, and a known set that fails a hurdle."""

    def __init__(self, means, unfit, seed):
        noise = np.random.default_rng(seed).normal(0, 0.1, (100, len(means)))
        self.all = pd.DataFrame(noise + list(means.values()), columns=list(means))
        self.unfit, self.refusals, self.work = unfit, {}, set()

    def gains(self, explainers, images, by):
        self.work |= set(itertools.product(explainers, images))
        return self.all.loc[images, explainers]

    def failures(self, name, images):
        return "unfit" * (name in self.unfit)


def test_the_race_finds_the_best_that_passes_with_little_work():
    means = {"cheat": 0.6, "best": 0.4} | {f"other {i}": 0.3 - 0.02 * i for i in range(18)}
    winners = []
    for seed in range(20):
        judge = PlantedJudge(means, {"cheat"}, seed)
        *_, standings = race.race(judge, list(means), iter(range(100)))
        winners.append(standings.finalists[0])
        assert len(judge.work) < 20 * 200 / 15
    assert "cheat" not in winners and winners.count("best") >= 18


@pytest.mark.slow
def test_all_the_kits_explainers_race_canonized(shapes_model):
    news = []
    choice = xk.recommend(shapes_model, xk.make_shapes(40).images, 600, progress=news.append)
    assert choice.explainer and len(news) > 20
    assert "lrp_gamma(gamma=1, canonize=True)" in choice.table.index
    assert "on the object" not in str(choice)
