"""How many images go through the network at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from xaikit.core.deadline import check_time
from xaikit.core.errors import XaikitError

CACHE = 13_000_000  # bytes of one layer's results, beyond which a CPU gets slower per image
FRAMES = 5_000_000  # the same for a pass's inputs, which are copied several times on the way
MEMORY = 1_000_000_000  # bytes that autograd may keep in one pass, unless a GPU says otherwise
_CHOSEN: ContextVar[int | None] = ContextVar("batch_size", default=None)


@contextmanager
def batch_size_of(size: int | None) -> Iterator[None]:
    """Within the block, a pass of any model takes this many images. None changes nothing."""
    if size is not None and size < 1:
        raise XaikitError("batch_size must be at least 1.")
    token = _CHOSEN.set(size or _CHOSEN.get())
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def suitable_size(example: Tensor, activations: list[int], weights: int) -> int:
    """The images for one pass, given the bytes of the weights, and of one image's activations."""
    if example.is_cuda:
        memory = torch.cuda.get_device_properties(example.device).total_memory // 4
    else:
        memory = MEMORY
    size = min(memory // sum(activations), 1024 if example.ndim == 2 else 256)
    if example.is_cpu and example.ndim > 2:
        # Weights are read once in each pass, so large ones want more images, and any want four.
        cached = max(CACHE, weights // 8) // max(activations)
        size = min(size, 24, max(4, min(cached, FRAMES // example[0].nbytes)))
    return max(1, size)


class Passes:
    """Cuts work into passes through one network. No pass has more than `limit` images."""

    def __init__(self, default: int, limit: int | None = None) -> None:
        self.default, self.limit = default, limit

    @property
    def size(self) -> int:
        size = _CHOSEN.get() or self.default
        return min(size, self.limit or size)

    def run(self, compute: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """`compute(*columns)`, a few rows at a time, and half as many whenever memory runs out."""
        results, done = [], 0
        while done < len(columns[0]):
            check_time()
            is_whole = len(columns[0]) <= self.size
            part = columns if is_whole else [column[done : done + self.size] for column in columns]
            try:
                results.append(compute(*part))
                done += len(part[0])
            except (RuntimeError, MemoryError) as error:
                if len(part[0]) == 1 or not _is_out_of_memory(error):
                    raise
                self.limit = min(self.size, len(part[0]) // 2)
        return torch.cat(results) if len(results) != 1 else results[0]


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has a class for it. The CPU and MPS say it in words."""
    words = ("can't allocate memory", "not enough memory", "out of memory")
    by_class = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return by_class or any(phrase in str(error) for phrase in words)
