"""What a table of scores comes to, in a few sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from xaikit.analysis.hurdles import HURDLES, failures
from xaikit.core.methods import Method
from xaikit.core.statistics import LEVEL, holm, paired_test
from xaikit.core.tables import number, p_text
from xaikit.metrics.removal import relevance_gain

Rows = list[dict[Any, Any]]  # of a summary, the best first
VERDICTS = {"better": "beats", "worse": "loses to", "unclear": "has no clear gap to"}


def conclusions(
    scores: pd.DataFrame, summary: pd.DataFrame, metrics: list[Method]
) -> dict[str, list[str]]:
    """The sentences for each model. The first is the answer.

    Faithfulness decides, among the explainers that pass the hurdles, as in `recommend`.
    """
    plain = pd.DataFrame(scores)  # without attrs, which pandas would copy attrs at every step
    return {
        str(name): _conclusion(plain[plain["model"] == name], rows, metrics)
        for name, rows in pd.DataFrame(summary).groupby("model", sort=False)
    }


def _conclusion(scores: pd.DataFrame, summary: pd.DataFrame, metrics: list[Method]) -> list[str]:
    wide = scores.pivot(index="image", columns=["metric", "explainer"], values="value")
    explainers = summary[summary["verdict"] != "control"]
    tested = explainers[explainers["n"] > 0]
    hurdles = [metric for metric in metrics if metric.function in HURDLES]
    ruled_out = {
        name: why
        for name in tested["explainer"].unique()
        if (why := failures({h.function: wide[h.name, name] for h in hurdles}))
    }
    judges = [m for m in metrics if m.better and m.name in set(tested["metric"])]
    judges = [m for m in judges if m.function not in HURDLES]
    faithful = [metric for metric in judges if metric.family == "faithfulness"]
    decisive = min(faithful, key=lambda m: m.function is not relevance_gain, default=None)

    def ranked(metric: Method) -> Rows:
        rows = tested[(tested["metric"] == metric.name) & ~tested["explainer"].isin(ruled_out)]
        return rows.sort_values("mean", ascending=metric.better == "lower").to_dict("records")

    if decisive is None:
        sentences = ["These scores name no explainer to trust: none has a faithfulness score."]
    else:
        unscored = explainers[(explainers["metric"] == decisive.name) & (explainers["n"] == 0)]
        reason = f"has no score on {decisive.name} for any image"
        ruled_out = dict.fromkeys(unscored["explainer"], reason) | ruled_out
        sentences = list(_answer(ranked(decisive), summary, wide[decisive.name]))
    sentences += [f"{name} is ruled out: it {why}." for name, why in ruled_out.items()]
    if decisive and len({hurdle.function for hurdle in hurdles}) < len(HURDLES):
        sentences.append("Not every hurdle was tested: a map may ignore the class or the weights.")
    others = (ranked(metric) for metric in judges if metric is not decisive)
    return sentences + [_lead(rows[0], summary) for rows in others if rows]


def _answer(rows: Rows, summary: pd.DataFrame, table: pd.DataFrame) -> Iterator[str]:
    if not rows:
        yield "None of these explainers can be trusted: each one is ruled out."
        return
    leader, *others = rows
    name = leader["explainer"]
    if pd.isna(leader["control"]):
        yield f"{name} leads on faithfulness, but there is no control to compare with."
    elif leader["verdict"] == "better":
        yield f"Use {name}: it is the most faithful of these, and beats the controls."
    elif leader["n"] < 6:
        yield "There are too few images to name an explainer: no gap is clear with fewer than six."
    else:
        yield "No explainer is recommended: the most faithful of these does not beat the controls."
    yield _lead(leader, summary)
    if leader["verdict"] != "better":
        return
    weak = [row["explainer"] for row in others if row["verdict"] != "better"]
    rivals = [row["explainer"] for row in others if row["verdict"] == "better"]
    p = holm([paired_test(table[name], table[rival])[1] for rival in rivals])
    ties = [rival for rival, value in zip(rivals, p, strict=True) if not value < LEVEL]
    behind = [rival for rival in rivals if rival not in ties]
    for wording, names in [
        ("It ties with {}.", ties),
        ("Less faithful, though better than the controls: {}.", behind),
        ("Not shown to beat the controls: {}.", weak),
    ]:
        if names:
            yield wording.format(", ".join(names))


def _lead(row: dict[Any, Any], summary: pd.DataFrame) -> str:
    """The leader's mean on one metric, beside the best control's."""
    text = f"On {row['metric']}, {row['explainer']} leads with {number(row['mean'])}"
    if row["undefined"]:
        text += f" (undefined for {row['undefined']} of {row['n'] + row['undefined']} images)"
    if pd.isna(row["p"]):
        return f"{text}."
    control = summary.set_index(["metric", "explainer"])["mean"][row["metric"], row["control"]]
    return (
        f"{text}, and {VERDICTS[row['verdict']]} the best control, {row['control']}, "
        f"with {number(control)} ({p_text(row['p'])})."
    )
