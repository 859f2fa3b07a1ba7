"""Full float32 precision, whichever of torch's switches the caller has set."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

backends: Any = torch.backends
cudnn = backends.cudnn
# From the top down: a switch that is set to "none" reads as the one above it.
SWITCHES = (
    *(backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul),
    *(backends.mkldnn.conv, backends.mkldnn.matmul),
)


class Precision(NamedTuple):
    """The state of torch's switches."""

    values: list[str]
    allows_tf32: bool  # cuDNN's older switch


FULL = Precision(["none"] * len(SWITCHES), False)
_CALLERS: ContextVar[Precision | None] = ContextVar("callers_precision", default=None)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 or bfloat16 in place of float32, and cuDNN's repeatable algorithms."""
    algorithms = cudnn.deterministic, cudnn.benchmark
    with _switched_to(FULL) as before:
        token = _CALLERS.set(_CALLERS.get() or before)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = algorithms
            _CALLERS.reset(token)


@contextmanager
def callers_precision() -> Iterator[None]:
    """Within `full_precision`, the switches as they were outside it."""
    if callers := _CALLERS.get():
        with _switched_to(callers):
            yield
    else:
        yield


def current_precision() -> list[str]:
    return [switch.fp32_precision for switch in SWITCHES]


@contextmanager
def _switched_to(precision: Precision) -> Iterator[Precision]:
    values = current_precision()
    for switch in SWITCHES:
        switch.fp32_precision = "none"
    try:
        before = Precision(values, cudnn.allow_tf32)
    except RuntimeError:  # this older switch cannot be read while it disagrees with the others
        before = Precision(values, True)
    _set(precision)
    try:
        yield before
    finally:
        _set(before)


def _set(precision: Precision) -> None:
    cudnn.allow_tf32 = precision.allows_tf32
    for switch, value in zip(SWITCHES, precision.values, strict=True):
        switch.fp32_precision = "none"
        if switch.fp32_precision != value:
            switch.fp32_precision = value


def in_double(values: Tensor) -> Tensor:
    """The values as float64. MPS has no such type, so from there they move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()
