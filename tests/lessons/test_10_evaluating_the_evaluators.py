from itertools import product

import pytest
import torch

import xaikit as xk
from tests.lessons.harness import Lesson


class TestEvaluatingTheEvaluators(Lesson):
    name = "10_evaluating_the_evaluators"

    def test_deletion_puts_the_right_answer_last(self, lesson):
        means = lesson["puzzle_scores"].groupby("explainer").value.mean()
        assert means.pop("the exact shape") > means.max() + 0.15
        assert list(lesson["guesses"]["class"][:4]) == ["circle", "square", "triangle", "cross"]

    def test_the_known_answers_are_right(self, lesson):
        accuracy = lesson["accuracy"]
        for bench in lesson["benches"]:
            assert accuracy[bench, "whole"] > 0.95 and accuracy[bench, "alone"] > 0.95
            assert accuracy[bench, "without"] == pytest.approx(0.25, abs=0.05)

    def test_damage_starts_at_nothing_and_grows(self, lesson):
        right = lesson["shapes"][:8].masks.float()
        for kind in lesson["kinds"]:
            errors = [(lesson["damage"](right, kind, a) - right).norm() for a in lesson["amounts"]]
            assert errors[0] == 0 and (torch.stack(errors).diff() > 0).all()

    def test_the_paper_cases(self, lesson):
        assert lesson["notice"](lesson["steps"]) == pytest.approx(4 / 6)
        assert lesson["p"] == pytest.approx(2 / 32)

    @pytest.mark.parametrize("bench", ["shape", "tag"])
    def test_the_reading_of_the_card(self, lesson, bench):
        card = lesson["cards"][bench]
        assert card.shrink["pixel_energy"] == 0
        assert (card.loc["pointing_game", ["shrink", "noise", "fog"]] == 0).all()
        assert card.mean(axis=1).idxmax() == "iou" and card.fog["iou"] == pytest.approx(4 / 6)
        by_order = ["rank_accuracy", "deletion", "insertion", "relevance_gain", "road"]
        by_order.append("correlation")
        assert (card.fog[by_order].abs() < 0.05).all()
        assert card.fog["average_drop"] < -0.2
        assert card.swell["insertion"] < 0.1
        assert (card.loc["insertion", ["shrink", "noise"]] > 0.5).all()
        # On the shape, this cell lies between 0.4 and 0.55, with the order drawn for tied pixels.
        assert card["shift"]["insertion"] > max(0, card["shift"]["deletion"]) + 0.1
        assert (card.loc[["road", "correlation"]].drop(columns="fog") > 0.5).all(axis=None)
        assert card.loc["sparseness", ["shift", "shrink"]].tolist() == [0, -1]

    def test_deletion_works_on_one_bench_only(self, lesson):
        shape, tag = (card.loc["deletion"] for card in lesson["cards"].values())
        assert (tag[["shift", "shrink", "noise"]] > 0.5).all()
        assert (shape[["swell", "shrink", "noise"]] < -0.3).all()
        assert lesson["cards"]["tag"].swell["average_drop"] < -0.3

    def test_relevance_gain_misses_only_the_swollen_tag(self, lesson):
        shape, tag = (card.loc["relevance_gain"].drop("fog") for card in lesson["cards"].values())
        assert abs(tag.pop("swell")) < 0.2 and (tag > 0.5).all() and (shape > 0.5).all()

    def test_signs_silence_the_false_alarm_on_the_tag(self, lesson):
        metrics = ["random_logit", "class_correlation"]
        scores = xk.evaluate(*lesson["benches"]["tag"], "lrp_epsilon_plus", metrics, controls=False)
        means = scores.groupby("metric").value.mean()
        assert means["random_logit"] > 0.95 and means["class_correlation"] < -0.9

    def test_no_cheat_is_recommended(self, lesson):
        assert lesson["choice"].explainer == "grad_cam"
        assert "deaf hardly depends on the class" in " ".join(lesson["choice"].sentences)

    def test_nobody_wins_without_weights(self, lesson):
        assert lesson["podium"](0, 0, 0, 0, 0)[1] == {"winner": "none"}

    def test_each_alarm_catches_one_fault(self, lesson):
        change = lesson["faults"] - lesson["faults"].loc["grad_cam"]
        alarms = {
            "average_sensitivity": "jumpy",
            "random_logit": "deaf",
            "parameter_randomization": "stale",
        }
        for metric, fault in alarms.items():
            assert change[metric][fault] > 0.15 and change[metric].drop(fault).abs().max() < 0.06
        assert change.pixel_energy.abs().max() < 0.01
        assert change.road[["deaf", "stale"]].abs().max() < 0.001 and change.road["jumpy"] < -0.1

    def test_only_shuffled_weights_leave_scores_undefined(self, lesson):
        assert set(lesson["undefined"].index.unique("metric")) == {"parameter_randomization"}
        # Speckles would break a constant heatmap, unless it is zero.
        grad_cam, jumpy = lesson["undefined"]["parameter_randomization"][["grad_cam", "jumpy"]]
        assert grad_cam == jumpy > 0

    def test_the_mask_beats_its_copies_but_not_lrp(self, lesson):
        first = lesson["my_samples"]
        rivals = lesson["copies"] | {"lrp": "lrp_epsilon_plus"}
        scores = xk.evaluate(lesson["model"], first, rivals, lesson["road"])
        means = scores.groupby("explainer").value.mean()
        assert means.pop("lrp") > means["mask"] + 0.05
        assert means.pop("mask") > means.max() + 0.1

    def test_the_cheat_wins_three_families_and_no_explainer_wins_all(self, lesson):
        means = lesson["table"].mean().unstack("metric")
        lead = means.loc["wallpaper"] - means.loc[lesson["entrants"]].max()
        assert (lead[["complexity", "robustness", "randomization"]] > 0.05).all()
        assert (lead[["localization", "faithfulness"]] < -0.3).all()
        assert len(set(lesson["best"].values())) >= 3
        assert (means.loc["grad_cam"] > means.loc["saliency"] + 0.04).all()

    def test_overlapping_intervals_hide_one_real_gap(self, lesson):
        for family, a, b in [
            ("localization", "lrp_alpha2_beta1", "lrp_epsilon_plus"),
            ("faithfulness", "lrp_epsilon_plus", "excitation_backprop"),
        ]:
            first, second = (lesson["interval"](lesson["table"][family, name]) for name in (a, b))
            assert first[1] < second[2] - 0.02 and first[0] > second[0]
        assert (
            lesson["duels"]["localization"][1] < 0.01 and lesson["duels"]["faithfulness"][1] > 0.15
        )

    def test_grad_cam_is_first_on_one_bench_and_last_on_the_other(self, lesson):
        shape, tag = (result["rank_accuracy"] for result in lesson["results"].values())
        assert shape["grad_cam"] > shape.drop("grad_cam").max() + 0.1
        assert tag["grad_cam"] < tag.drop("grad_cam").min() - 0.3
        assert lesson["places"]["shape"].pixel_energy["grad_cam"] >= 4
        heatmaps = xk.explain(*lesson["benches"]["tag"], "grad_cam").heatmap()
        assert (heatmaps[:, :24, :24].amax((1, 2)) == 1).all()
        assert xk.metrics.pointing_game(heatmaps, lesson["tags"]).mean() < 0.1

    @pytest.mark.parametrize(
        ("weights", "cheat", "winner"),
        [
            ((1, 1, 1, 5, 5), False, "grad_cam"),
            ((5, 1, 5, 1, 1), False, "lrp_alpha2_beta1"),
            ((1, 1, 1, 5, 5), True, "wallpaper"),
        ],
    )
    def test_the_weights_choose_the_winner(self, lesson, weights, cheat, winner):
        assert lesson["podium"](*weights, cheat)[1]["winner"] == winner
        places = lesson["standings"](weights, cheat).mean()
        assert places.pop(winner) < places.min() - 0.4

    def test_equal_weights_leave_two_in_the_race(self, lesson):
        leads = lesson["standings"](None).rank(axis=1, method="min") == 1
        first = leads.div(leads.sum(axis=1), axis=0).mean()
        assert first["lrp_epsilon_plus"] > 0.55 and 0.25 < first["excitation_backprop"] < 0.42

    def test_who_can_win(self, lesson):
        choices = [weights for weights in product([0, 1, 5], repeat=5) if any(weights)]
        winners = {lesson["standings"](weights).mean().idxmin() for weights in choices}
        assert len(winners) >= 4 and "saliency" not in winners
        equal = lesson["standings"](None, cheat=True).mean()
        assert equal["wallpaper"] < equal[["saliency", "deeplift", "guided_backprop"]].min() - 1
