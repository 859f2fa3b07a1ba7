"""Timing two ways to one result, turn and turn about."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Row:
    """`ours(n)` and `theirs(n)` do the same work on the first n images, and return its numbers."""

    name: str
    ours: Callable
    peer: str = ""
    theirs: Callable | None = None
    target: float | None = None  # the speed-up aimed at
    passes: float = 0  # per image, counting a forward or a backward pass as one
    tolerance: float | None = 1e-3  # None where the two differ by definition or by chance
    once: bool = False  # it does not grow with the number of images
    whole: bool = False  # its start-up would mislead an estimate, so it always takes all images
    images: int | None = None  # it takes so many, in place of any count above 1


def clock(work, count):
    start = time.perf_counter()
    result = work(count)
    return time.perf_counter() - start, result


def difference(ours, theirs):
    """The length of the difference, over the length of the peer's result."""
    ours, theirs = np.broadcast_arrays(np.asarray(ours, float), np.asarray(theirs, float))
    return float(np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-12))


def measure(row, counts, seconds):
    """For each count: the images used, each side's median time per image, and their difference.

    A row uses fewer images than asked for if one round would take longer than `seconds`.
    """
    sides = [side for side in (row.ours, row.theirs) if side]
    # A warm-up. First calls have their own rows.
    each = sum(clock(side, row.images or 1)[0] for side in sides)
    done = set()
    for count in [1] if row.once else counts:
        if count > 1 and row.images:
            count = row.images
        elif count > 1 and not row.whole:
            each = sum(clock(side, 8)[0] for side in sides) / 8 if each < 0.3 else each
            count = count if count * each <= seconds else int(seconds / each) // 4 * 4 or 1
        if count in done:
            continue
        done.add(count)
        rounds = []
        while len(rounds) < 15 and sum(t for r in rounds for t, _ in r) < min(seconds, 2):
            order = sides[:: -1 if len(rounds) % 2 else 1]
            timed = {side: clock(side, count) for side in order}
            rounds.append([timed[side] for side in sides])
        times = [statistics.median(r[i][0] for r in rounds) / count for i in range(len(sides))]
        each, results = sum(times), [result for _, result in rounds[-1]]
        yield count, times, difference(*results) if row.theirs else None
