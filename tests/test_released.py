"""What release 0.1.0 stored still opens, and its scores still come out."""

import math
from pathlib import Path

import pandas as pd
import pytest

import xaikit as xk
from xaikit.model.cache import prepare

# For these, a seed gives other noise, or another order of tied pixels, than it did in 0.1.0.
DRAWN = ["deletion", "insertion", "road", "average_sensitivity", "max_sensitivity"]


def load(name):
    return xk.load_scores(Path(__file__).with_name("released") / f"{name}.parquet")


def score_again(saved, model, **settings):
    methods = (list(saved[column].unique()) for column in ("explainer", "metric"))
    return xk.evaluate(model, xk.make_shapes(3), *methods, controls=False, **settings)


@pytest.mark.parametrize("name", ["explainers", "metrics"])
def test_scores_saved_by_0_1_0(name):
    saved = load(name)
    assert saved.attrs["settings"]["xaikit"] == "0.1.0" and xk.summarize(saved)["n"].eq(3).all()
    assert list(saved) == ["model", "image", "explainer", "metric", "value"]
    saved = saved[~saved.metric.isin(DRAWN)].reset_index(drop=True)
    prepare(model := xk.load_model()).expect(math.inf)  # 0.1.0 always used its fast copy
    scores = score_again(saved, model)
    pd.testing.assert_frame_equal(scores[list(saved)], saved, rtol=1e-4, atol=1e-4)


def test_0_1_0s_random_scores_lie_among_those_of_other_seeds(shapes_model):
    saved = load("metrics").query("metric in @DRAWN").reset_index(drop=True)
    draws = pd.concat([score_again(saved, shapes_model, seed=s).value for s in range(16)], axis=1)
    gaps = (saved.value - draws.mean(axis=1)).abs()
    assert len(gaps) == 15 and (gaps <= 4 * draws.std(axis=1) + 1e-4).all()
