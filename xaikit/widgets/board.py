"""The explorer's four panels. matplotlib draws them once; what moves is painted on top."""

import numpy as np
import torch
from matplotlib.axes import Axes
from PIL import Image, ImageColor, ImageDraw
from scipy.ndimage import binary_erosion
from torch import Tensor

from xaikit.figures import BLUE, GREEN, INK, ORANGE, RED, caption, draw_heatmap, draw_image, panels
from xaikit.metrics.localization import iob, ior, iou

CURVES = {"IoU": (iou, BLUE, "-"), "IoB": (iob, GREEN, "--"), "IoR": (ior, RED, ":")}
THRESHOLDS = np.linspace(0, 0.99, 51)


class Board:
    """Photo with ground truth and region, heatmap, explanation map, and overlap by threshold."""

    def __init__(
        self, image: Tensor, mask: Tensor, heatmap: Tensor, shown: Tensor, titles: list[str]
    ) -> None:
        figure, axes = panels(1, 4, height=2.75, width=9.6)
        figure.set_layout_engine("none")
        places = (0.003, 0.246, 0.489)
        for ax, left, title in zip(axes, places, titles, strict=False):
            ax.set_position((left, 0.03, 0.235, 0.82))
            caption(ax, title, 28)
        draw_image(axes[0], image, mask)
        draw_heatmap(axes[1], heatmap, mask)
        draw_image(axes[2], shown)
        axes[3].set_position((0.77, 0.17, 0.212, 0.68))
        _draw_curves(axes[3], heatmap, mask)

        self.base = figure.picture()
        self.photo, self.chart = (_corners(axes[i], self.base.height) for i in (0, 3))
        left, top, right, bottom = self.photo
        enlarged = Image.fromarray(heatmap.float().numpy())
        self.heat = np.array(
            enlarged.resize((right - left, bottom - top), Image.Resampling.NEAREST)
        )
        self.pixels = np.array(self.base.crop(self.photo))
        self.tinted = (0.55 * self.pixels + 0.45 * np.array(ImageColor.getrgb(ORANGE))).astype("u1")

    def at(self, threshold: float) -> Image.Image:
        """The panels, with the region tinted and outlined, and the threshold marked."""
        region = self.heat > threshold
        pixels = np.where(region[..., None], self.tinted, self.pixels)
        core = binary_erosion(region, iterations=2, border_value=1)
        pixels[region & ~core] = ImageColor.getrgb("#FFD23F")
        picture = self.base.copy()
        picture.paste(Image.fromarray(pixels), self.photo)
        left, top, right, bottom = self.chart
        x = left + threshold * (right - left)
        ImageDraw.Draw(picture).line([x, top, x, bottom], INK, width=3)
        return picture


def _draw_curves(ax: Axes, heatmap: Tensor, mask: Tensor) -> None:
    thresholds = torch.tensor(THRESHOLDS).to(heatmap)[:, None, None]
    for name, (overlap, colour, dashes) in CURVES.items():
        values = overlap(heatmap, mask, thresholds)  # type: ignore[arg-type]
        ax.plot(THRESHOLDS, values.numpy(), dashes, color=colour, lw=2.4, label=name, clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    ax.set_xlabel("threshold", labelpad=1)
    tight = {"columnspacing": 0.7, "handlelength": 1.5, "handletextpad": 0.3, "frameon": False}
    ax.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, **tight)  # type: ignore[call-overload]
    if not mask.any():
        ax.text(0.5, 0.5, "no ground truth\nfor this class", ha="center", va="center")


def _corners(ax: Axes, height: int) -> tuple[int, int, int, int]:
    left, bottom, right, top = map(round, ax.get_window_extent().extents)
    return left, height - top, right, height - bottom
