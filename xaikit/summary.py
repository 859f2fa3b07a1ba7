"""From scores to a table: means, their uncertainty, and whether they beat the controls."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.latex import wide_table
from xaikit.core.statistics import LEVEL, holm, interval, paired_test
from xaikit.core.tables import ARROWS, Table, number, p_text
from xaikit.evaluation.plan import CLASSES, COLUMNS
from xaikit.evaluation.registry import CONTROLS, resolve

__all__ = ["Summary", "holm", "interval", "number", "paired_test", "summarize"]

KEYS = ["model", "metric", "explainer"]
FIELDS = ["mean", "low", "high", "n", "undefined", "direction", "control", "p", "verdict"]
FIELDS += ["p_uncorrected", "rank", "perfect"]


class Summary(Table):
    """A DataFrame that displays its rows grouped and rounded."""

    def _groups(self) -> list[str] | None:
        """The columns of `by`, which come first. None if this is no longer a whole summary."""
        columns, count = list(self.columns), len(KEYS + FIELDS)
        return columns[:-count] if columns[-count:] == KEYS + FIELDS and len(self) else None

    def _blocks(self) -> list[str]:
        """The columns that tell rows apart, beside the metric and the explainer."""
        models = ["model"] if self["model"].nunique() > 1 else []
        return models + (self._groups() or [])

    def readable(self) -> pd.DataFrame:
        """The table as it is displayed, in text."""
        if self._groups() is None:
            return pd.DataFrame(self)
        metrics = self["metric"].astype(str) + self["direction"].map(ARROWS).fillna("")
        blocks = [
            self[name].astype(object).where(self[name].notna(), "–") for name in self._blocks()
        ]
        rows = self.to_dict("records")
        columns = {
            "mean": [number(row["mean"]) for row in rows],
            "95% interval": [_interval_text(row) for row in rows],
            "n": self["n"].tolist(),
            "undefined": self["undefined"].tolist(),
        }
        if self["rank"].max() > 1:
            columns["mean rank"] = [number(row["rank"], 2) for row in rows]
        rival = self.attrs.get("against") or "the best control"
        columns[f"against {rival}"] = [_sentence(row) for row in rows]
        levels = [metrics, *blocks, self["explainer"]]
        index = pd.MultiIndex.from_arrays(levels, names=[None] * len(levels))
        return pd.DataFrame(columns, index=index)

    def footnote(self) -> str:
        if self._groups() is None:
            return ""
        remarks, tests = [], "explainers and groups" if self._groups() else "explainers"
        if self["perfect"].notna().any():
            remarks.append("A control that is perfect by construction is no rival.")
        if (self["p"] > self["p_uncorrected"]).any():
            remarks.append(f"p is Holm-corrected for the {tests} tested on one metric and model.")
        return " ".join(remarks)

    def to_latex(  # type: ignore[override]
        self, buf: Any = None, *, digits: int = 3, intervals: bool = True, **options: Any
    ) -> str | None:
        """A tabular of explainers by metrics, with arrows, intervals and the best mean in bold.

        It is returned, or else written to the file `buf`. With any of pandas' own options, or
        without some of the summary's columns, it is pandas' table.
        """
        if options or self._groups() is None:
            return super().to_latex(buf, **options)
        if self.duplicated([*self._blocks(), "metric", "explainer"]).any():
            raise XaikitError("A row appears twice. Join the scores first, and then summarize.")
        plain = pd.DataFrame(self).reset_index(drop=True)
        text = wide_table(plain, self._blocks(), digits, intervals)
        if buf is None:
            return text
        if hasattr(buf, "write"):
            buf.write(text)
        else:
            Path(buf).expanduser().write_text(text, encoding="utf-8")
        return None


def _interval_text(row: dict) -> str:
    return "–" if math.isnan(row["low"]) else f"{number(row['low'])} to {number(row['high'])}"


def _sentence(row: dict) -> str:
    if pd.notna(row["perfect"]):
        return f"control, no rival: {row['perfect']}"
    if math.isnan(row["p"]):
        return row["verdict"]
    wording = {"better": "beats", "worse": "loses to", "unclear": "no clear gap to"}
    return f"{wording[row['verdict']]} {row['control']} ({p_text(row['p'])})"


def summarize(
    scores: pd.DataFrame,
    against: str | None = None,
    by: str | Sequence[str] | None = None,
    correction: Literal["holm"] | None = "holm",
) -> Summary:
    """A row per model, metric and explainer.

    against: the explainer that the others are tested against. By default the best control.
    by: columns to group by, such as "label", "prediction", "target" or one that you added.
    correction: "holm" corrects p for all the tests on one metric and model: those of every
        explainer, in every group. None leaves it as it is.

    The columns are:
    mean, low, high: the mean of the defined scores and its 95% bootstrap interval.
    n, undefined: how many scores are defined, and how many are not.
    control, p, verdict: the rival, and a paired test against it. The verdict is "better" or
        "worse" where p < 0.05, else "unclear". A control's is "control".
    rank: the mean place among the explainers, from 1, on the images where all have a score.
    perfect: why a control cannot lose on this metric, which makes it no rival.

    The scores' notes are kept in `attrs["notes"]`, and displayed ahead of the table.
    """
    groups = [by] if isinstance(by, str) else list(dict.fromkeys([] if by is None else by))
    settings, notes = scores.attrs.get("settings", {}), scores.attrs.get("notes", [])
    scores = _checked(scores, groups)
    if against is not None and against not in (names := list(scores["explainer"].unique())):
        raise XaikitError(unknown("explainer in these scores", str(against), map(str, names)))
    if correction not in ("holm", None, False):
        raise XaikitError(f'correction is "holm" or None, not {correction!r}.')

    rows = []
    for metric, block in scores.groupby("metric", sort=False):
        facts = _facts(str(metric), settings)
        for model, part in block.groupby("model", sort=False):
            family = [
                group | {"model": model, "metric": metric} | row
                for group, members in _split(part, groups)
                for row in _compare(members, against, *facts)
            ]
            raw = [row["p_uncorrected"] for row in family]
            for row, p in zip(family, holm(raw) if correction else raw, strict=True):
                is_unclear = row["verdict"] in ("better", "worse") and not p < LEVEL
                rows.append(row | {"p": p, "verdict": "unclear" if is_unclear else row["verdict"]})
    summary = Summary(rows, columns=groups + KEYS + FIELDS)
    summary.attrs = {"notes": list(notes), "against": against}
    return summary


def _checked(scores: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    """The columns that matter, with each score once."""
    if missing := [column for column in COLUMNS if column not in scores]:
        raise XaikitError(f"These are not the scores of evaluate: {missing[0]!r} is missing.")
    for name in groups:
        if name in COLUMNS + FIELDS:
            raise XaikitError(f"A summary uses {name!r} itself. Group by a column of another name.")
        if name not in scores and name in CLASSES:
            raise XaikitError(f"These scores have no column {name!r}: evaluate them again.")
        if name not in scores:
            raise XaikitError(unknown("column", str(name), map(str, scores.columns.drop(COLUMNS))))
    # Without attrs, which pandas would copy at every step.
    columns = {name: scores[name].array for name in groups + COLUMNS}
    scores = pd.DataFrame(columns).astype(dict.fromkeys(COLUMNS[:4], object) | {"value": float})
    scores = scores.drop_duplicates()  # the controls of several runs
    if (twice := scores[scores.duplicated(groups + COLUMNS[:4])]).size:
        model, image, explainer, metric, _ = twice[COLUMNS].iloc[0]
        raise XaikitError(
            f"{metric} of {explainer} on {image} appears twice for {model}, with different values. "
            "Give each run's settings a name of their own, as in 'iou(threshold=0.3)'."
        )
    return scores


def _facts(metric: str, settings: dict[str, Any]) -> tuple[str | None, list[str], dict[str, str]]:
    """The metric's direction, the controls, and those that are perfect on it, each with why.

    Where the scores have no record of them, the names decide.
    """
    try:
        method = resolve(metric, "metric")
        better, perfect = method.better, dict(method.perfect)
    except XaikitError:
        better, perfect = None, {}
    better = settings.get("directions", {}).get(metric) or better
    controls = settings.get("controls", CONTROLS)
    perfect = settings.get("perfect", {}).get(metric, perfect)
    return better, controls, {name: why for name, why in perfect.items() if name in controls}


def _split(scores: pd.DataFrame, groups: list[str]) -> Iterator[tuple[dict, pd.DataFrame]]:
    if not groups:
        yield {}, scores
        return
    for values, members in scores.groupby(groups, dropna=False, observed=True):
        yield dict(zip(groups, values, strict=True)), members


def _compare(
    scores: pd.DataFrame,
    against: str | None,
    better: str | None,
    controls: list[str],
    perfect: dict[str, str],
) -> Iterator[dict[str, Any]]:
    """Each explainer's row for one metric, model and group, ahead of any correction."""
    table = scores.pivot(index="image", columns="explainer", values="value")
    gains = -table if better == "lower" else table
    rival: Any = against
    if against is None:
        means = gains[[name for name in controls if name in gains and name not in perfect]].mean()
        rival = means.idxmax() if means.count() else None
    ranked = gains.drop(columns=controls, errors="ignore").dropna(axis=1, how="all").dropna()
    ranks = ranked.rank(axis=1, ascending=False).mean() if better else {}

    for name, count in scores["explainer"].value_counts(sort=False).items():
        known = table[name].dropna()
        row: dict[str, Any] = dict(zip(("mean", "low", "high"), interval(known), strict=True))
        row |= {"explainer": name, "n": len(known), "undefined": count - len(known)}
        row |= {"direction": better, "rank": ranks.get(name, math.nan)}
        row |= {"control": None, "p_uncorrected": math.nan, "verdict": ""}
        if name in controls:
            row |= {"verdict": "control", "perfect": perfect.get(name)}
        elif name == rival:
            row |= {"verdict": "reference"}
        elif better and rival in gains:
            gain, p = paired_test(gains[name], gains[rival])
            verdict = "better" if gain > 0 else "worse"
            row |= {"control": rival, "p_uncorrected": p, "verdict": verdict}
        yield row
