import pytest

import xaikit as xk
from tests.lessons.harness import Lesson
from xaikit.core.maps import correlation

EB, A2B1, PLUS = "excitation_backprop", "lrp_alpha2_beta1", "lrp_epsilon_plus"


class TestCanonization(Lesson):
    name = "08_canonization"

    def test_formula_and_kit_give_the_paper_results(self, lesson):
        x, weight, s, t, h = (lesson[name] for name in ("x", "weight", "s", "t", "h"))
        layers = {"a": (weight, 0 * t), "b": (s[:, None] * weight, t)}
        for net, expected in {"a": [0.7, 0.3], "b": [0.25, 0.3]}.items():
            assert lesson["z_plus"](x, *layers[net], h / 10).tolist() == pytest.approx(expected)
            found = xk.explain(lesson[net], lesson["pixels"], PLUS, 1).attribution.flatten()
            assert found.tolist() == pytest.approx(expected, abs=1e-4)

    def test_the_other_two_rules_give_the_paper_results(self, lesson):
        for name, expected in {EB: [1.35, 0.45], A2B1: [1.4, 0]}.items():
            found = xk.explain(lesson["a"], lesson["pixels"], name, 1).attribution.flatten()
            assert found.tolist() == pytest.approx(expected, abs=1e-4)

    def test_the_rules_change_and_the_gradient_does_not(self, lesson):
        def change(name):
            a, b = (xk.explain(lesson[net], lesson["pixels"], name, 1) for net in "ab")
            return (a.attribution - b.attribution).abs().max()

        assert min(map(change, lesson["rules"])) > 0.4
        assert change("input_x_gradient") < 1e-5

    def test_the_folds_leave_only_rounding(self, lesson):
        assert lesson["gap"] < 1e-5
        assert (lesson["after"] - lesson["before"]).abs().max() < 1e-3

    def test_the_answers_about_the_widget(self, lesson):
        change = lesson["paired"]["canonized"] - lesson["paired"]["original"]
        for metric in ("sparseness", "pixel_energy"):
            assert abs(change[metric, EB, "kitten"]) < 0.02
            assert min(change[metric, name, "kitten"] for name in (A2B1, PLUS)) > 0.05
        assert change["pixel_energy", EB, "kitten"] < -0.003
        assert change["pixel_energy", EB, "hammer"] > 0.04

    def test_lrp_gains_about_the_published_amounts(self, lesson):
        change = lesson["change"]
        published = {"sparseness": (0.09, 0.07), "pixel_energy": (0.06, 0.04)}
        for metric, gains in (published | {"rank_accuracy": (0.02, 0.01)}).items():
            for name, gain in zip((A2B1, PLUS), gains, strict=True):
                mean, low, _ = change[metric, name]
                assert low > 0 and mean == pytest.approx(gain, abs=0.015)
                assert metric not in published or mean > change[metric, EB][0] + 0.015

    def test_not_every_family_improves(self, lesson):
        for name in (EB, A2B1, PLUS):
            for metric in ("region_perturbation", "random_logit"):
                _, low, high = lesson["change"][metric, name]
                assert low < 0 < high
        assert lesson["change"]["average_sensitivity", A2B1][1] > 0.01  # 0.015, give or take a draw
        assert lesson["change"]["average_sensitivity", EB][2] < -0.005
        starred = lesson["cells"][A2B1].str.endswith("★")
        assert starred["Robustness"].all() and not starred["Faithfulness"].any()

    def test_a_small_clear_change_shows_its_sign_and_digits(self, lesson):
        assert lesson["signed"](-0.00042) == "-.0004"
        shown = lesson["cells"][PLUS]["Robustness"].item()
        assert shown.startswith(("-.002 (", "-.003 ("))  # seeds give -.0022 to -.0030

    def test_robustness_is_near_the_published(self, lesson):
        means = lesson["means"]["original"].unstack().average_sensitivity
        assert means[[EB, A2B1, PLUS]].tolist() == pytest.approx([0.16, 0.21, 0.14], abs=0.05)

    def test_the_table_sets_ours_beside_the_published(self, lesson):
        assert lesson["table"].loc["α2β1", "published"].tolist()[:2] == [".67/.76", ".65/.67"]
        for text in lesson["published"].values():
            assert [len(line.split()) for line in text.splitlines()] == [6, 6, 6]

    def test_the_blob_and_excitation_backprop_pass_some_families_only(self, lesson):
        table = lesson["means"]["canonized"].unstack()
        blob, rules = table.loc["center"], table.drop("center")
        assert blob.rank_accuracy > rules.rank_accuracy.max() + 0.02
        assert blob.region_perturbation < rules.region_perturbation.min() - 0.1
        assert blob.average_sensitivity == 0 and blob.random_logit == pytest.approx(1)
        assert rules.random_logit[EB] > max(0.95, rules.random_logit.drop(EB).max() + 0.05)

    def test_excitation_backprop_explains_espresso_like_the_cat(self, lesson):
        cat, dog, espresso = lesson["by_class"].values()
        assert correlation(cat.heatmap(), espresso.heatmap()) > 0.9
        on_dog = [xk.metrics.pixel_energy(e.heatmap(), dog.masks) for e in (cat, dog)]
        assert on_dog[1] > on_dog[0] + 0.1

    def test_twins_get_one_audit_only_once_canonized(self, lesson):
        images = lesson["tagged"].images
        assert (lesson["cheat"](images) - lesson["twin"](images)).abs().max() < 1e-5
        model, twin = lesson["audit"].values()
        assert model[0] > 0.65 and twin[0] < 0.35
        assert abs(model[1] - twin[1]) < 1e-5
