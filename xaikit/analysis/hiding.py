"""Hiding one region in all images, beside an equal region elsewhere."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from xaikit.analysis.regions import as_mask, controls, hidden, place
from xaikit.analysis.survey import ALL, Survey, answers_of
from xaikit.core.errors import XaikitError
from xaikit.core.tables import Table
from xaikit.model.working import select
from xaikit.samples.containers import Box, checked_masks
from xaikit.summary import number

VERSIONS = ("as is", "hidden", "control")
ROWS = 21  # that are displayed


class HidingTable(Table):
    """A DataFrame that displays its first rows, with shares in per cent."""

    def readable(self) -> pd.DataFrame:
        shown = {}
        for name, values in self.head(ROWS).items():
            if "images" in str(name):
                shown[name] = values
            elif "output" in str(name):
                shown[name] = values.map(number)
            else:
                shown[name] = values.map(lambda x: "–" if pd.isna(x) else f"{x:.0%}")
        return pd.DataFrame(shown)


def to_region(region: Any, size: tuple[int, ...]) -> Tensor:
    """A box, its four edges, or a mask, as a mask of this height and width."""
    try:
        values = None if isinstance(region, Box) else torch.as_tensor(region).cpu()
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(0)
    if values is None or values.shape == (4,):
        mask = as_mask(region if values is None else Box(*values.tolist()), size)
    elif values.ndim >= 2:
        mask = checked_masks(values, (1, *size))[0]
    else:
        raise XaikitError("A region is a box (left, top, right, bottom), or a mask (H, W).")
    if mask.all() or not mask.any():
        raise XaikitError("The region must cover some of the image, and leave some.")
    return mask


def hide_everywhere(survey: Survey, region: Tensor, progress: bool) -> HidingTable:
    """By class, the most affected first: the model's answers in each version of the images."""
    model, control, parts = survey.model, controls(region)[0], []
    table = survey.table.set_index("image")
    for batch in survey.plan.batches(survey.samples, "Hiding" if progress else None):
        images, rows, columns = batch.images(model), table.loc[batch.names], {}
        target = torch.tensor(rows["target"].to_numpy())
        versions = images, hidden(images, region), hidden(images, control)
        for version, confidences in zip(VERSIONS, map(model.confidences, versions), strict=True):
            answers = answers_of(model, confidences, rows)
            own = pd.Series(select(confidences, target).tolist(), rows.index)
            if model.outputs.task == "regression":
                columns["output", version] = own
                columns["output moves by", version] = (own - rows["confidence"]).abs()
            else:
                columns["accuracy", version] = answers["correct"].astype(float)
                columns["confidence", version] = own
                columns["answers changed", version] = answers["prediction"] != rows["prediction"]
        parts.append(pd.DataFrame(columns).astype(float))

    images = pd.concat(parts).dropna(axis=1, how="all")
    *others, change = images.columns.unique(0)
    images = images[[*others, change]].drop(columns=(change, "as is"))
    classes = images.groupby(table["class"])
    by_class = classes.mean().sort_values((change, "hidden"), ascending=False, kind="stable")
    by_class.insert(0, ("images", ""), classes.size())
    overall = pd.DataFrame([[len(images), *images.mean()]], [ALL], by_class.columns)
    result = HidingTable(pd.concat([overall, by_class]) if len(by_class) > 1 else overall)

    hid, other = images[change].mean()
    if model.outputs.task == "regression":
        does = f"moves the output by {hid:.3g} on average", f"by {other:.3g}"
    else:
        does = f"changes {hid:.0%} of the model's answers", f"changes {other:.0%}"
    note = (
        f"Hiding the region at the {place(region)} {does[0]}. The control, an equal region at "
        f"the {place(control)}, {does[1]}."
    )
    if (shared := (region & control).sum() / region.sum()) > 0:
        note += f" The two have {shared:.0%} of their pixels in common."
    if len(result) > ROWS:
        note += f" Of {len(by_class):,} classes, the {ROWS - 1} most affected are displayed."
    result.attrs["notes"] = [note]
    return result
