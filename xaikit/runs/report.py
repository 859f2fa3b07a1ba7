"""One self-contained web page about a finished evaluation."""

import json
import re
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from xaikit.analysis import pages
from xaikit.analysis.curves import draw_curves
from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.methods import Method
from xaikit.core.statistics import LEVEL, holm, interval, paired_test
from xaikit.core.tables import ARROWS, Table, number
from xaikit.evaluation.batch import Batch
from xaikit.evaluation.plan import Plan
from xaikit.plots import plot_scores, show, show_scored, spread
from xaikit.samples.containers import Samples
from xaikit.summary import Summary

SAME = "the same"
EXAMPLES = 3  # at each end
ROUNDING = 1e-4  # of the scores' scale: a model and its canonized form may differ by this
CURVE_IMAGES, PICTURED = 8, 4
# The folders of an absolute path. A page that is passed on should not show where its author works.
FOLDERS = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?[\\/]+(?:[^\\/:\n]*[^\\/:\s'"][\\/]+)+""")


def render(scores: pd.DataFrame, summary: Summary, plan: Plan, samples: Samples) -> str:
    """The page. Its curves and examples explain a few of the images afresh."""
    settings, problems = scores.attrs["settings"], scores.attrs["problems"]
    plain = pd.DataFrame(scores)  # without attrs, which pandas would copy at every step
    wide = plain.pivot(index="image", columns=["metric", "model", "explainer"], values="value")
    wide = wide.sort_index(axis=1)
    readable = samples[[i for i, name in enumerate(samples.names) if name not in problems]]
    one_pass = min(model.passes.size for model in plan.models.values())
    few = plan.read(_some(readable, max(CURVE_IMAGES, one_pass)))
    pictured = [name for name, model in plan.models.items() if len(model.shape) == 3]
    return pages.render(
        "report.html",
        title=f"Explanations of {' and '.join(plan.models)}",
        settings=settings,
        conclusions=scores.attrs["conclusions"],
        record=json.dumps(settings, indent=2, ensure_ascii=False),
        notes=[FOLDERS.sub("", note) for note in scores.attrs["notes"]],
        problems={name: FOLDERS.sub("", why) for name, why in problems.items()},
        means=side_by_side(summary),
        level=LEVEL,
        overview=pages.embed(plot_scores(summary), "png"),
        metrics=[
            {
                "method": metric,
                "summary": Summary(summary[summary["metric"] == metric.name]),
                "pairs": _corrected([*_pairs(wide[metric.name], plan, metric.better)]),
            }
            for metric in plan.metrics
        ],
        heatmaps={name: found for name in pictured if (found := _heatmaps(plan, name, few))},
        curves={name: found for name in pictured if (found := _curves(plan, name, few))},
        curve_count=len(few.names),
        accuracies=plan.accuracy.measure() if plan.accuracy else {},
        has_labels=bool(plan.accuracy and plan.accuracy.labels),
        regressors=[k for k, model in plan.models.items() if model.outputs.task == "regression"],
        examples=list(_examples(plan, samples, wide)) if pictured else [],
    )


def side_by_side(summary: Summary) -> Table:
    """Explainers by metrics. Each cell holds the models' means, as "first / second"."""
    table = pd.DataFrame(summary)
    headings = table["metric"] + table["direction"].map(ARROWS).fillna("")
    cells = table["mean"].map(number).groupby([table["explainer"], headings]).agg(" / ".join)
    in_order = cells.unstack().loc[table["explainer"].unique(), headings.unique()]
    means = Table(in_order.rename_axis(index=None, columns=None))
    means.attrs = summary.attrs
    return means


def _some(samples: Samples, count: int) -> Samples:
    return samples[np.sort(np.random.default_rng(0).permutation(len(samples))[:count])]


def _under_test(plan: Plan) -> list[Method]:
    """The explainers, as opposed to the controls."""
    return [e for e in plan.explainers if not e.is_control] or plan.explainers


def _pairs(table: pd.DataFrame, plan: Plan, better: str | None) -> Iterator[dict[str, Any]]:
    """Each two models under one explainer; then each model's leading explainer against the rest."""
    names = [e.name for e in _under_test(plan)]
    sign = -1 if better == "lower" else 1
    for earlier, later in combinations(plan.models, 2):
        for name in names:
            by_model = table.xs(name, axis=1, level="explainer")
            yield from _compare(name, by_model[later], by_model[earlier], sign)
    for model in plan.models:
        order = (sign * table[model][names].mean()).dropna().sort_values(ascending=False).index
        for other in order[1:]:
            yield from _compare(model, table[model][order[0]], table[model][other], sign)


def _compare(shared: str, a: pd.Series, b: pd.Series, sign: int) -> Iterator[dict[str, Any]]:
    """The row about a - b, if two images or more have both scores."""
    gaps = (a - b).dropna()
    if len(gaps) < 2:
        return
    gap, low, high = interval(gaps)
    _, p = paired_test(a, b)
    verdict = str(a.name if sign * gap > 0 else b.name)
    if gaps.abs().max() <= ROUNDING * a.abs().max():
        verdict, p = SAME, 1.0
    labels = {"shared": shared, "first": a.name, "second": b.name, "verdict": verdict}
    yield labels | {"gap": gap, "low": low, "high": high, "n": len(gaps), "p": p}


def _corrected(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One metric's comparisons, with p corrected for their number."""
    for row, p in zip(rows, holm([row["p"] for row in rows]), strict=True):
        row["p"] = p
        if not p < LEVEL and row["verdict"] != SAME:
            row["verdict"] = "no clear gap"
    return rows


def _heatmaps(plan: Plan, model: str, batch: Batch) -> str | None:
    methods = _under_test(plan)
    found = zip(methods, plan.explain(batch, model, methods), strict=True)
    shown = {
        method.name: e[spread(e.target.tolist(), PICTURED)]
        for method, e in found
        if not isinstance(e, NotApplicable)
    }
    return pages.embed(show(shown, sign=plan.sign), "jpeg") if shown else None


def _curves(plan: Plan, model: str, batch: Batch) -> str | None:
    try:
        return pages.embed(draw_curves(plan, batch, model), "png")
    except XaikitError:  # every heatmap is empty, which the tables say
        return None


def _examples(plan: Plan, samples: Samples, wide: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Each explainer's best and worst images, by the first metric that gave it scores."""
    metrics = sorted(plan.metrics, key=lambda metric: "mask" not in metric.inputs)
    for method, name in product(_under_test(plan), plan.models):
        scored = [m for m in metrics if wide[m.name, name, method.name].count()]
        if not scored:
            continue
        metric = scored[0]
        values = wide[metric.name, name, method.name].dropna()
        values = values.sort_values(ascending=metric.better == "lower", kind="stable")
        if len(values) > 2 * EXAMPLES:
            values = values.iloc[np.r_[:EXAMPLES, -EXAMPLES:0]]
        (e,) = plan.explain(plan.read(samples[list(values.index)]), name, [method])
        if isinstance(e, NotApplicable):
            continue
        figure = show_scored(e, values.tolist(), 2 * EXAMPLES, plan.sign)
        yield {
            "explainer": method.name,
            "model": name,
            "metric": metric,
            "images": list(zip(e.names, e.captions, strict=True)),
            "picture": pages.embed(figure, "jpeg"),
        }
