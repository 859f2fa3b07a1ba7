"""Large jobs on CUDA follow torch's TF32 setting. All else is computed in full float32.

A small job would gain little from less precision, and it is where results are compared digit by
digit. float16 has as many digits as TF32 and is faster, but it has far less range. So it stands in
only where it is measured to be as exact.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, fx, nn

from xaikit.core.precision import callers_precision, full_precision
from xaikit.graph.nodes import clone, once_per_graph
from xaikit.graph.operations import has_weights, head_of

LARGE = 1000  # passes of one image
GRADIENT_SCALE = 256  # lifts small gradients into float16's range
AS_EXACT = 2  # float16's error may be so many times TF32's
_PASSES: ContextVar[float] = ContextVar("passes", default=0)


@contextmanager
def job_of(passes: float) -> Iterator[None]:
    """The block is part of a job of so many passes."""
    token = _PASSES.set(passes)
    try:
        yield
    finally:
        _PASSES.reset(token)


def is_large_job(images: Tensor) -> bool:
    return images.is_cuda and _PASSES.get() >= LARGE


def jobs_precision(images: Tensor) -> AbstractContextManager:
    """The precision for a pass of these images, and for its way back."""
    return callers_precision() if is_large_job(images) else nullcontext()


def is_as_exact(compute: Callable[[bool], Tensor]) -> bool:
    """Whether `compute(in_float16)` errs about as little with float16 as it does without."""
    with full_precision():
        exact = compute(False)
    usual = (compute(False) - exact).norm()
    try:
        return bool((compute(True) - exact).norm() <= AS_EXACT * usual)
    except RuntimeError:  # an operation does not take float16
        return False


@once_per_graph
def with_float32_head(graph: fx.Graph) -> fx.Graph:
    """In float16 a logit of 20 would move in steps of 0.016."""
    graph = clone(graph)
    for node in filter(has_weights, head_of(graph)):
        node.meta["layer"] = InFloat32(node.meta["layer"])
    return graph


class InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())
