"""A layer's feature maps and their gradient, for class activation maps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.explainers.sources import Source, default_layer, sources_in
from xaikit.graph.grids import Grid
from xaikit.graph.nodes import output_of
from xaikit.graph.trace import LayerCall, hooked
from xaikit.model.large_jobs import jobs_precision
from xaikit.model.working import WorkingCopy, derivative, select


def feature_maps(
    model: WorkingCopy,
    images: Tensor,
    target: Tensor | None,
    layer: str | Sequence[str] | None,
    layout: str | None,
) -> tuple[Tensor, Tensor]:
    """The layer's output as maps (N, K, h, w), and the gradient of the target's logit by them,
    which is zero without a target. The maps of several layers follow one another along K."""
    shape = images.shape[1:]
    layer = layer or default_layer(model, shape)
    names: Sequence = layer if isinstance(layer, list | tuple) else [layer]
    if not all(isinstance(name, str) for name in names):
        raise XaikitError('Give the layer by its name in named_modules(), as in layer="layer4".')
    if not isinstance(layout, str | None):
        raise XaikitError('Give the layout as text, as in layout="NHWC".')
    sources = [s for name in dict.fromkeys(names) for s in sources_in(model, shape, name, layout)]

    with jobs_precision(images):
        logits, outputs = _run(model, images, sources, needs_gradient=target is not None)
    if not outputs and len(images) == 1:
        raise NotApplicable(f"The model's calls of {layer!r} differ from image to image.")
    if not outputs:  # the model loops over the images, or over groups of them
        targets = [None] * len(images) if target is None else target.expand(len(images)).split(1)
        singles = zip(images.split(1), targets, strict=True)
        parts = [feature_maps(model, *single, layer, layout) for single in singles]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    maps, gradients = [], []
    for source, y, g in zip(sources, outputs, _gradients(logits, target, outputs), strict=True):
        y = y.dequantize() if y.is_quantized else y.detach()
        maps.append(source.grid.as_maps(y.to(images)))
        gradients.append(source.grid.as_maps(g.to(images)))
    return (maps[0], gradients[0]) if len(maps) == 1 else _on_one_grid(maps, gradients)


def last_stage(model: WorkingCopy) -> str | tuple[str, ...]:
    """The name of the last layer whose feature maps carry the decision, or several that do so
    together. Where no module ends there, as after a functional ReLU, it is "@" and the function."""
    return default_layer(model, model.example.shape[1:])


def grid_of(model: WorkingCopy, layer: str) -> Grid:
    """The layout of a layer whose last call gives all its feature maps, for the whole batch."""
    first = sources_in(model, model.example.shape[1:], layer, None)[0]
    if first.call < first.calls - 1 or first.grid.images == 1:
        raise NotApplicable(f'The model calls {layer!r} several times. "grad_cam" combines them.')
    return first.grid


def _run(
    model: WorkingCopy, images: Tensor, sources: list[Source], needs_gradient: bool
) -> tuple[Tensor, list[Tensor]]:
    """The logits and the sources' outputs; no outputs if the pass went otherwise than measured."""
    wanted = [(source.name, source.call) for source in sources]
    found: dict[LayerCall, Tensor] = {}

    @torch.enable_grad()
    def keep(call: LayerCall, output: Tensor) -> Tensor:
        if not (found and output.requires_grad):  # so the backward pass stops here
            output = output.detach().requires_grad_(needs_gradient and output.is_floating_point())
        found[call] = output
        return output.clone()

    graph = model.fast_graph if all(source.calls == 1 for source in sources) else None
    nodes = {output_of(graph, call[0]): call for call in wanted} if graph else {}
    if len(nodes) == len(wanted) and None not in nodes:
        logits = model.one_pass(images, hook=lambda n, y: keep(nodes[n], y) if n in nodes else y)
    else:
        has_steps = any(name.startswith("@") for name, _ in wanted)  # which fast kernels would hide
        with hooked(model.net, wanted, keep) as calls:
            logits = model(images) if has_steps else model.one_pass(images, fast=False)
        if len(found) < len(wanted) or any(calls[s.name] != s.calls for s in sources):
            return logits, []
    outputs = [found[call] for call in wanted]
    fit = all(s.grid.fits(y, len(images)) for s, y in zip(sources, outputs, strict=True))
    return logits, outputs if fit else []


def _gradients(logits: Tensor, target: Tensor | None, outputs: list[Tensor]) -> Sequence[Tensor]:
    if target is None:
        return [torch.zeros(y.shape, device=y.device) for y in outputs]
    if len(outputs) == 1 or not logits.requires_grad:
        return [derivative(select(logits, target), outputs[0])]
    return torch.autograd.grad(select(logits, target).sum(), outputs, materialize_grads=True)


def _on_one_grid(maps: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Coarse maps are enlarged to the finest grid. Each map's gradient keeps its sum."""
    size = [max(x.shape[axis] for x in maps) for axis in (2, 3)]

    def enlarged(x: Tensor) -> Tensor:
        return F.interpolate(x, size, mode="bilinear")

    def spread(gradient: Tensor) -> Tensor:
        share = gradient[0, 0].numel() / (size[0] * size[1])
        larger = enlarged(gradient)
        drift = larger.mean((2, 3), keepdim=True) - gradient.mean((2, 3), keepdim=True)
        return share * (larger - drift)

    return torch.cat(list(map(enlarged, maps)), 1), torch.cat(list(map(spread, gradients)), 1)
