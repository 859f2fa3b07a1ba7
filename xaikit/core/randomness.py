"""Random numbers that repeat, and that leave the user's own generators as they were."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

ROW = 4096
STARTS = 2**22  # the places in a table of noise at which a draw may start
_DIGESTS = WeakTensorKeyDictionary()  # by batch of images, what gives a hash of each


def digest(*tensors: Tensor) -> int:
    """A 64-bit hash of the tensors' contents."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(as_bytes(tensor.cpu()).numpy().data)
    return state.intdigest()


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def checksum(*tensors: Tensor) -> int:
    """Like `digest`, but it differs between devices, since a GPU does the work itself."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    sums = [row_sums([x for x in tensors if x.device == device]) for device in devices]
    return digest(*(tensor for tensor in tensors if tensor.is_cpu), *sums)


def row_sums(tensors: list[Tensor]) -> Tensor:
    """The tensors' bits in long rows, each summed with random odd weights, so that any change to a
    single number changes its row's sum."""
    parts = [as_bytes(tensor) for tensor in tensors]
    padding = parts[0].new_zeros(4 * ROW - sum(map(len, parts)) % (4 * ROW))
    rows = torch.cat([*parts, padding]).view(torch.int32).view(-1, ROW)
    odd = rows.new_tensor(np.random.default_rng(0).integers(2**62, size=ROW) | 1, dtype=torch.int64)
    return torch.cat([(some * odd).sum(1) for some in rows.split(ROW)])


def seeded(images: Tensor, device: str | None) -> Tensor:
    """The images on the device. They are hashed at most once, and need not come back for it."""
    moved, original = images.to(device), images.detach()
    _DIGESTS[moved] = cache(lambda: _digests(original))
    return moved


def _digests(images: Tensor) -> list[int]:
    if known := _DIGESTS.get(images):
        return known()
    return [digest(image) for image in images.cpu().float()]


def generators(images: Tensor, seed: int) -> list[np.random.Generator]:
    """For each image, random numbers that depend on it and the seed alone, not on its batch."""
    return [np.random.default_rng([number, seed]) for number in _digests(images)]


def random_map(images: Tensor, shape: tuple[int, ...], seed: int) -> Tensor:
    """For each image, uniform numbers in [0, 1) that are independent of all its other draws."""
    maps = [random.spawn(1)[0].random(shape, "float32") for random in generators(images, seed)]
    return torch.from_numpy(np.stack(maps)).to(images.device)


def noise_like(
    images: Tensor, kind: Literal["normal", "uniform"], draws: int, seed: int
) -> Iterator[Tensor]:
    """So many draws of noise for the images: standard normal, or uniform in [-1, 1).

    Each is a stretch of one long table, from a random start. That is much faster than drawing
    every number, and gives the same noise on any device.
    """
    size = images[0].numel()
    table = _table(kind, STARTS + size, images.device)
    starts = [random.integers(STARTS, size=draws).tolist() for random in generators(images, seed)]
    for draw in zip(*starts, strict=True):
        yield torch.stack([table[start : start + size] for start in draw]).view_as(images)


@lru_cache(maxsize=2)
def _table(kind: str, length: int, device: torch.device) -> Tensor:
    random = np.random.default_rng(0)
    numbers = random.standard_normal(length) if kind == "normal" else random.uniform(-1, 1, length)
    return torch.from_numpy(numbers).float().to(device)


@contextmanager
def global_seed(seed: int) -> Iterator[Callable[[], bool]]:
    """Seed the global generators for code that relies on them, and put them back afterwards.

    Yields a function that tells whether anything has been drawn since.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            sources = [torch.default_generator, *torch.cuda.default_generators]
            for source in sources:
                source.manual_seed(seed)

            def state() -> tuple:
                tensors = digest(*(source.get_state() for source in sources))
                return random.getstate(), pickle.dumps(np.random.get_state()), tensors

            start = state()
            yield lambda: state() != start
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def probe(count: int, shape: tuple[int, ...]) -> Tensor:
    """The same random inputs in [0, 1] every time."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))
