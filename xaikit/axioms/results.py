"""The table of verdicts, and the counterexamples in it."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from xaikit.axioms.checks import AXIOMS
from xaikit.axioms.trials import Candidate, Evidence, Trial
from xaikit.core.errors import XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import to_relevance
from xaikit.core.tables import Table
from xaikit.figures import BLUE, Figure, caption, draw_heatmap, draw_image, draw_outline, panels

COLUMNS = ["explainer", "axiom", "violated", "verdict", "gap", "tries", "reason", "counterexample"]


class Counterexample:
    """A case on which an explainer breaks an axiom. In a notebook it displays as a figure.

    `models`, `inputs`, `target` and `attributions` hold the case, and `story` tells it.
    """

    def __init__(self, axiom: str, candidate: Candidate, trial: Trial, evidence: Evidence) -> None:
        self.axiom, self.explainer, self.image = axiom, candidate.method, trial.example.name
        self.models, self.target = evidence.models, int(trial.example.target)
        self.inputs = {name: x.cpu() for name, x in evidence.inputs.items()}
        self.attributions = {name: a.cpu() for name, a in evidence.attributions.items()}
        self.story, self.gap = evidence.story, evidence.gap
        self._trial, self._fill = trial, candidate.fill

    @standard_modes()
    def replay(self) -> float:
        """Run the explainer on the case once more, and return the gap."""
        return self._trial.run(Candidate(self.explainer, self._fill)).gap

    def draw(self) -> Figure:
        """The inputs and the attributions side by side, the attributions on one scale."""
        shown = self.inputs | self.attributions
        figure, axes = panels(1, len(shown), height=3.2, width=8.1)
        relevance = {name: to_relevance(a)[0] for name, a in self.attributions.items()}
        peak = torch.stack(list(relevance.values())).abs().quantile(0.995)
        for ax, (name, values) in zip(axes, shown.items(), strict=True):
            if values.ndim != 4:
                _bars(ax, values.flatten(), self.inputs if name in self.inputs else relevance)
            elif name in self.inputs:
                draw_image(ax, values[0])
            else:
                draw_heatmap(ax, relevance[name].abs())
                ax.images[0].set_clim(0, float(peak) or None)
            if values.ndim == 4 and self.axiom == "sensitivity":
                draw_outline(ax, (self.inputs["input"] != self.inputs["baseline"])[0].any(0))
            caption(ax, name, 28)
        figure.suptitle(self._headline(), parse_math=False, fontweight="bold")
        figure.supxlabel(self.story, parse_math=False, wrap=True, fontsize=11)
        return figure

    def _headline(self) -> str:
        return f"{self.explainer.label} breaks {self.axiom.replace('_', ' ')}"

    def __repr__(self) -> str:
        return f"<{self._headline()} on input {self.image}. {self.story}>"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict, dict]:
        return self.draw()._repr_mimebundle_(**options)


def _bars(ax: Any, values: Tensor, peers: dict[str, Tensor]) -> None:
    bars = ax.bar(range(1, len(values) + 1), values.numpy(), 0.6, color=BLUE)
    if len(values) <= 6:
        ax.set_xticks(range(1, len(values) + 1), [f"x{i + 1}" for i in range(len(values))])
        ax.bar_label(bars, [f"{value + 0:.3g}" for value in values], fontsize=12)
    extent = torch.cat([peer.flatten() for peer in peers.values()])
    ax.update_datalim([(0, float(extent.min())), (len(values) + 1, float(extent.max()))])
    ax.axhline(0, color="black", lw=0.8)
    ax.use_sticky_edges = False
    ax.margins(y=0.15)


class Verdicts(Table):
    """A DataFrame with a row per explainer and axiom, which displays as a matrix of them.

    `trials` is a table of every try, with its image and its gap.
    """

    _metadata = ["trials"]
    trials: pd.DataFrame

    def find(self, explainer: str | None = None, axiom: str | None = None) -> Counterexample:
        """The first counterexample for this explainer and axiom; either may be left open."""
        if axiom not in (None, *AXIOMS):
            raise XaikitError(unknown("axiom", axiom, AXIOMS))
        for found in self["counterexample"].dropna():
            if explainer in (None, found.explainer.name) and axiom in (None, found.axiom):
                return found
        asked = " and ".join(repr(name) for name in (explainer, axiom) if name)
        raise XaikitError(f"These verdicts hold no counterexample{asked and ' for '}{asked}.")

    def readable(self) -> pd.DataFrame:
        """The table as it is displayed, in text."""
        if list(self.columns) != COLUMNS or self.empty or self.duplicated(COLUMNS[:2]).any():
            return pd.DataFrame(self)
        matrix: dict[str, dict[str, str]] = {}
        for row in self.to_dict("records"):
            gap = f"{100 * row['gap']:.{2 if row['gap'] < 0.1 else 3}g}%"
            text = f"✗ violated (gap {gap})" if row["violated"] else row["verdict"]
            matrix.setdefault(row["axiom"].replace("_", " "), {})[row["explainer"]] = text
        return pd.DataFrame(matrix, index=list(self["explainer"].unique())).fillna("")

    def _repr_html_(self) -> str:
        html = super()._repr_html_()
        return html.replace("<td>✗", '<td style="font-weight: bold; background: #D55E0033">✗')
