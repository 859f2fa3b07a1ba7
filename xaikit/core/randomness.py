"""Random numbers that repeat, and that leave the user's own generators as they were."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from torch import Tensor


def digest(*tensors: Tensor) -> int:
    """A 64-bit hash of the tensors' contents."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.intdigest()


def generator(image: Tensor, seed: int) -> np.random.Generator:
    """Random numbers that depend on this image and the seed alone, not on its batch."""
    return np.random.default_rng([digest(image.float()), seed])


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
