"""Filling holes in an image so that each missing pixel is the weighted mean of its neighbours.

That is a linear system with an equation for each missing pixel. It is solved by conjugate
gradients, whose every step starts from an estimate made on coarser and coarser grids (multigrid).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DAMPING = 0.8  # a full step to the neighbours' mean can swing back and forth for ever
ANCHORING = 0.75  # a coarse cell lies farther from the known pixels; only the speed depends on it
COARSEST = 4  # pixels along the longer side
AT_ONCE = 250_000  # pixels, beyond which a CPU's cache no longer holds the work


@torch.no_grad()
def impute(image: Tensor, hole: Tensor, tolerance: float = 1e-6) -> Tensor:
    """The image (C, H, W) with the pixels of `hole` (H, W) solved for, or a batch of both.

    A direct neighbour counts twice as much as a diagonal one. Some pixel must be known. The error
    is about `tolerance` times the range of the known pixels.
    """
    size = max(1, AT_ONCE // hole.shape[-2:].numel())
    if image.is_cpu and hole.ndim == 3 and len(hole) > size:
        parts = zip(image.split(size), hole.split(size), strict=True)
        return torch.cat([impute(*part, tolerance) for part in parts])

    hole = hole.to(image.device, torch.bool).unsqueeze(-3)
    missing, known = hole.to(image), (~hole).to(image)
    given = image * known
    mean = _total(given) / _total(known)
    centred = given - mean * known  # around their mean, the numbers round less
    grid = Grid(missing, _neighbours(known), image.shape)
    solution = _solve(grid, missing * _neighbours(centred), tolerance * _range(centred))
    return given + missing * (mean + solution)


class Grid:
    """The equations at one resolution. `anchors` is the weight of each pixel's known neighbours."""

    def __init__(self, hole: Tensor, anchors: Tensor, shape: tuple[int, ...]) -> None:
        self.hole = hole
        self.weights = hole * (_neighbours(hole) + anchors)
        self.step = hole * DAMPING / (self.weights - 4).clamp(min=1e-3)
        # Every step uses the same memory, as asking for more would take longer than the arithmetic.
        self.x, self.rows, self.sums = hole.new_empty((3, *shape))
        self.coarser = None
        if max(shape[-2:]) > COARSEST:
            cells, anchors = _halved(hole).clamp(max=1), ANCHORING * _halved(hole * anchors)
            self.coarser = Grid(cells, anchors, (*shape[:-2], *cells.shape[-2:]))

    def pull(self, x: Tensor) -> Tensor:
        """For each missing pixel, the weighted sum of (neighbour - pixel). A known one is 0."""
        sums = _neighbours(x, self.rows, self.sums)
        return sums.mul_(self.hole).addcmul_(self.weights, x, value=-1)

    def estimate(self, goal: Tensor) -> Tensor:
        """Roughly the x whose pull cancels the goal. Averaging with the neighbours settles the
        fine detail, and the coarser grid the rest."""
        x = torch.mul(self.step, goal, out=self.x)
        if self.coarser:
            coarse = self.coarser.estimate(_halved(self.pull(x).add_(goal)))
            wide = coarse.repeat_interleave(2, dim=-1)[..., : x.shape[-1]]
            x[..., ::2, :].add_(wide)
            x[..., 1::2, :].add_(wide[..., : x.shape[-2] // 2, :])
            x.mul_(self.hole)
        return x.addcmul_(self.step, self.pull(x).add_(goal))

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return _total(torch.mul(a, b, out=self.rows))


def _solve(grid: Grid, remainder: Tensor, accuracy: Tensor) -> Tensor:
    """Preconditioned conjugate gradients. Each channel of each image stops by itself."""
    estimate = grid.estimate(remainder)
    x, direction = torch.zeros_like(remainder), estimate.clone()
    error = grid.dot(remainder, estimate)
    while (is_open := _range(estimate) > 2 * accuracy).any():
        pull = grid.pull(direction)
        length = (-error / grid.dot(direction, pull)).where(is_open, 0)
        x.addcmul_(length, direction)
        estimate = grid.estimate(remainder.addcmul_(length, pull))
        before, error = error, grid.dot(remainder, estimate)
        direction.mul_((error / before).where(is_open, 0)).add_(estimate)
    return x.add_(estimate)


def _neighbours(x: Tensor, rows: Tensor | None = None, sums: Tensor | None = None) -> Tensor:
    """The sum over each 3 x 3 window with the weights 1 2 1 / 2 4 2 / 1 2 1, by rows and then by
    columns. `rows` and `sums` are memory to work in."""
    rows = torch.add(x, x, out=rows)
    rows[..., 1:, :].add_(x[..., :-1, :])
    rows[..., :-1, :].add_(x[..., 1:, :])
    sums = torch.add(rows, rows, out=sums)
    sums[..., 1:].add_(rows[..., :-1])
    sums[..., :-1].add_(rows[..., 1:])
    return sums


def _halved(x: Tensor) -> Tensor:
    """The sum over each 2 x 2 block."""
    if x.shape[-2] % 2 or x.shape[-1] % 2:
        x = F.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))
    rows = x[..., ::2, :] + x[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def _total(x: Tensor) -> Tensor:
    return x.sum((-2, -1), keepdim=True)


def _range(x: Tensor) -> Tensor:
    return x.amax((-2, -1), keepdim=True) - x.amin((-2, -1), keepdim=True)
