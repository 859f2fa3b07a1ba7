"""An audit's findings in plain sentences."""

from collections import Counter

import numpy as np

from xaikit.analysis.regions import GRID, as_mask, place
from xaikit.analysis.survey import ALL, FEWEST, Survey
from xaikit.analysis.suspects import Finding, overlap
from xaikit.evaluation.labels import listed
from xaikit.plots import percent


def conclusion(survey: Survey, searched: list[str], findings: list[Finding]) -> list[str]:
    if not searched:
        least = f"{FEWEST} images of {GRID} x {GRID} pixels"
        return [f"No shortcut was sought: that takes at least {least}.", _overall(survey)]
    sentences = [text for same in by_place(findings) for text in _finding(survey, same)]
    if findings:
        sentences.append(
            "To see what happens in every class without it, call hide() on this audit."
        )
    else:
        sentences.append("Nothing is suspect.")
        sentences.append(
            "No mark recurs away from the middle, and no fixed region there "
            "matters clearly more than its mirror images. A shortcut that lies in the middle, "
            "moves about or covers the background is not ruled out, so look at the pictures."
        )
    classes = survey.table["class"].nunique()
    if classes > 1 and len(searched) - 1 < classes:
        alone = f"{len(searched) - 1} of the {classes:,} classes" if searched[1:] else "no class"
        sentences.append(
            f"All images were searched together, and {alone} alone. To search a class, audit "
            f"{FEWEST} or more of its images."
        )
    return [*sentences, _overall(survey)]


def by_place(findings: list[Finding]) -> list[list[Finding]]:
    """Findings whose boxes overlap, together. One class's goes before that of all images."""
    places: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda x: (not x.is_suspect, x.group == ALL)):
        if same := next((x for x in places if overlap(x[0].box, finding.box)), None):
            same.append(finding)
        else:
            places.append([finding])
    return places


def _finding(survey: Survey, same: list[Finding]) -> tuple[str, str]:
    """What was found in one place, and the evidence."""
    first, box = same[0], same[0].box
    classes = [x.group for x in same if x.is_suspect == first.is_suspect and x.group != ALL]
    whose = f"images of {listed(dict.fromkeys(classes))}" if classes else "the images"
    pixels = f"x {box.left:g} to {box.right:g}, y {box.top:g} to {box.bottom:g}"
    region = f"the {place(as_mask(box, survey.size))} ({pixels})"
    relies = f"Suspect: the model relies on {region} in {whose}."
    if not first.is_suspect:
        claim = f"A mark recurs at {region} in {whose}, but the model is not shown to rely on it."
    elif any(x.is_mark for x in same):
        claim = f"{relies} The same pattern recurs there, as a watermark or a tag would."
    else:
        claim = f"{relies} Look whether what lies there belongs to the object."
    return claim, _evidence(first, survey.model.outputs.task == "regression")


def _evidence(finding: Finding, is_value: bool) -> str:
    before, change, control, *_ = finding.hiding
    text = "It" if finding.group == ALL else f"For {finding.group!r} it"
    text += f" holds {percent(finding.heat)} of the heat, and hiding it "
    if is_value:
        text += f"moves the output by {change:.2f} standard deviations"
        return f"{text} (an equal region elsewhere: {control:.2f})."
    text += f"takes the model's confidence {_from_to(before, -change, -control)}."
    if finding.pasting:
        text += " Pasted on other classes' images, it takes the confidence in this class "
        text += f"{_from_to(*finding.pasting[:3])}."
    return text


def _from_to(before: float, change: float, control: float) -> str:
    after, other = (percent(abs(before + x)) for x in (change, control))
    return f"from {percent(before)} to {after} (an equal region elsewhere: {other})"


def _overall(survey: Survey) -> str:
    table = survey.table
    if not table["correct"].count():
        return f"There are {len(table):,} images, and no labels to check the model's answers by."
    right = f"{table['correct'].sum():,} of the {table['correct'].count():,}"
    return f"The model is right on {right} labelled images."


def about(survey: Survey, rows: np.ndarray) -> str:
    """One class in a few words."""
    table, shares = survey.table.iloc[rows], Counter[str]()
    for kind in survey.kinds(rows):
        shares[kind.place] += len(kind.rows)
    text = f"{len(rows):,} image{'s' * (len(rows) > 1)}"
    if table["correct"].count():
        text += f", {table['correct'].mean():.0%} right"
    if shares:
        kinds = [f"{name} {n / shares.total():.0%}" for name, n in shares.most_common()]
        text += f". Where the heat lies, by kind of heatmap: {', '.join(kinds)}"
    if len(wrong := survey.mistakes(rows)):
        worst = survey.table.iloc[wrong[0]]
        text += f". Its most confident mistake is {worst['prediction']!r} "
        text += f"({worst['confidence']:.0%}) for {worst['image']}"
    return text + "."


def caveats(survey: Survey) -> list[str]:
    """What was left out."""
    notes, problems = [], survey.plan.problems
    if problems:
        name, why = next(iter(problems.items()))
        notes.append(f"These images could not be read: {listed(problems)}. {name}: {why}")
    if empty := int((survey.heatmaps.flatten(1).amax(1) == 0).sum()):
        notes.append(f"{empty:,} of the heatmaps are empty or undefined.")
    for labels in filter(None, survey.plan.lacking.values()):
        notes.append(f"The model has no class for {listed(labels)}, so those are not checked.")
    return notes
