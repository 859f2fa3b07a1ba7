"""Explainers that gather a value for each token or position, over all of a network's blocks."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from xaikit.core.errors import NotApplicable, XaikitError
from xaikit.core.maps import image_size, upsample
from xaikit.core.methods import Range, explainer
from xaikit.explainers.lrp import epsilon_everywhere, relevance_rules
from xaikit.explainers.propagation import graph_of, signed_logit, with_head
from xaikit.graph.blocks import attention_layers, block_inputs, grids_at
from xaikit.graph.grids import Grid
from xaikit.graph.operations import kind
from xaikit.graph.walk import run
from xaikit.model.large_jobs import jobs_precision
from xaikit.model.working import WorkingCopy, select

Block = Annotated[int | None, Range(0, 11, limit=10_000)]
_GRIDS: WeakKeyDictionary = WeakKeyDictionary()  # by network, then by the nodes' names


def block_grids(model: WorkingCopy) -> dict[str, Grid]:
    """The layout of each block's input, by its node's name."""
    nodes = block_inputs(model.graph)
    grids = {n.name: grid for n, grid in zip(nodes, _grids(model, nodes), strict=True) if grid}
    if not grids:
        raise NotApplicable("No block of this model takes a grid of features over the image.")
    return grids


def attention_blocks(model: WorkingCopy) -> list[fx.Node]:
    """The attention layers, if they can be rolled out."""
    _token_grid(model)
    return list(attention_layers(model.graph))


@explainer(
    "Relevance over layers",
    "rule-based",
    "After Mehri et al. 2025, arXiv:2411.16760",
    needs=(relevance_rules, block_grids),
    blocks=block_grids,
    starts_signed=True,
)
def layer_relevance_sum(
    model: WorkingCopy, images: Tensor, target: Tensor, block: Block = None
) -> Tensor:
    """The sum over blocks of each position's relevance at the block's input, by the epsilon rule.

    With `block`, counted from 0, that block's term alone.
    """
    image_size(images)
    graph, grids = graph_of(model), block_grids(model)
    values: dict[str, Any] = dict.fromkeys(_chosen([*grids], block))

    def keep(node: fx.Node, value: Any) -> Any:
        if node.name in values and value.requires_grad:
            values[node.name] = value
        return value

    inputs = model.graph_input(images).detach().requires_grad_()
    with jobs_precision(images):
        logits = run(graph, inputs, with_head(graph, epsilon_everywhere()), keep)
        reached = {name: value for name, value in values.items() if value is not None}
        logit = signed_logit(logits, target).sum()
        relevances = torch.autograd.grad(logit, [inputs, *reached.values()], allow_unused=True)
    total = torch.zeros_like(images[:, :1])
    for name, relevance in zip(reached, relevances[1:], strict=True):
        total += upsample(grids[name].as_maps(relevance).sum(1, keepdim=True), images)
    return total


@explainer(
    "Attention rollout",
    "attention",
    "Abnar and Zuidema 2020, arXiv:2005.00928",
    needs=(attention_blocks,),
    blocks=attention_blocks,
)
def attention_rollout(
    model: WorkingCopy, images: Tensor, target: Tensor, gradient: bool = False, block: Block = None
) -> Tensor:
    """The class token's row of the product over blocks of (I + A) / 2. It ignores the class.

    A is the mean attention over heads. With `gradient` it is the mean of ReLU(A * dF/dA), as in
    Chefer et al. 2021, and the product is of I + A. With `block`, that block's A alone.
    """
    grid, shape = _token_grid(model)
    logits, weights = _attention(model, images, with_gradient=gradient)
    logit = select(logits, target)
    slopes = torch.autograd.grad(logit.sum(), weights if gradient else weights[-1:])

    def mean_over_heads(x: Tensor) -> Tensor:
        return x.detach().reshape(len(images), -1, *x.shape[-2:]).mean(1)

    # The rows that the logits read: the class token's, or all of them where tokens are averaged.
    is_read = (mean_over_heads(slopes[-1].abs()).sum(2)[:, None] > 0).to(images)
    row = is_read / is_read.sum(2, keepdim=True)
    if gradient:
        weights = [(a * slope).relu() for a, slope in zip(weights, slopes, strict=True)]
    for a in map(mean_over_heads, reversed(_chosen(weights, block))):
        if block is not None or a.shape[1] != a.shape[2]:  # no token is added to its own result
            row = row @ a
        else:
            row = row + row @ a if gradient else (row + row @ a) / 2
    as_values = row[..., None].expand(-1, shape[:-2].numel() // 2, -1, shape[-1])
    return upsample(grid.as_maps(as_values)[:, :1], images)


def _attention(model: WorkingCopy, images: Tensor, with_gradient: bool) -> tuple[Tensor, list]:
    """The logits, and each layer's attention. The last always has a gradient."""
    layers, weights = list(attention_layers(model.graph)), []
    inputs: dict[fx.Node, Any] = {x: None for layer in layers for x in layer.all_input_nodes}

    def open_up(node: Any, value: Any) -> Any:
        if node in layers:
            a, v, *rest = fx.map_arg(node.args, inputs.__getitem__)  # type: ignore[misc]
            if kind(node) == "attention":  # the mean of an identity matrix's rows is the weights
                query, key, (v, *rest) = a, v, rest
                eye = torch.eye(v.shape[-2]).to(v).expand(*v.shape[:-1], -1)
                options = fx.map_arg(node.kwargs, inputs.__getitem__)
                a = node.target(query, key, eye, *rest, **options)
            if with_gradient or node is layers[-1]:
                a = a if a.requires_grad else a.detach().requires_grad_()
                value = a @ v
            weights.append(a)
        if node in inputs:
            inputs[node] = value
        return value

    return run(model.graph, model.graph_input(images), hook=open_up), weights


def _token_grid(model: WorkingCopy) -> tuple[Grid, torch.Size]:
    """The layout and the shape of the first layer's values, if all layers mix the same tokens."""
    image_size(model.example)
    if not (layers := attention_layers(model.graph)):
        raise NotApplicable("This model has no attention to roll out. Use layer_relevance_sum.")
    values = list(layers.values())
    grids, tokens = _grids(model, values), []
    for grid, node in zip(grids, values, strict=True):
        *_, count, width = node.meta["shape"]
        tokens.append(grid and grid.index // width % count)  # for each channel and cell
    first, count = tokens[0], values[0].meta["shape"][-2]
    is_global = first is not None and len(first.unique()) == first[0].numel()
    is_alike = is_global and all(t is not None and torch.equal(t[0], first[0]) for t in tokens)
    lengths = [node.meta["shape"][-2] for node in [*values, *list(layers)[:-1]]]
    if not (is_alike and set(lengths) == {count}):
        raise NotApplicable(
            "Rollout needs attention among the same tokens in every block, but this model's is "
            "within windows, across channels or among changing tokens. Use layer_relevance_sum."
        )
    return grids[0], values[0].meta["shape"]


def _grids(model: WorkingCopy, nodes: list[fx.Node]) -> list[Any]:
    known, key = _GRIDS.setdefault(model.net, {}), tuple(node.name for node in nodes)
    if key not in known:
        known[key] = grids_at(model.graph, nodes, model.example, model.graph_input)
    return known[key]


def _chosen(blocks: list, block: int | None) -> list:
    if block is not None and block >= len(blocks):
        raise XaikitError(
            f"This model has the blocks 0 to {len(blocks) - 1}, and no block {block}."
        )
    return blocks if block is None else [blocks[block]]
