"""What each operation of a graph is. LRP, DeepLift, folding and the twins all ask here."""

import math
from typing import Any

from torch import fx

# ATen's operators and the kit's layers. The kind says what an operation does to the numbers that
# pass through it, and so which rule applies. The role tells apart those of one kind.
TABLE = {
    ("convolution", "plain"): "Conv1d Conv2d Conv3d",
    ("convolution", "border"): "BorderConv2d",
    ("convolution", "transposed"): "ConvTranspose1d ConvTranspose2d ConvTranspose3d",
    ("dense", "plain"): "Linear",
    ("batch_norm", "plain"): "BatchNorm1d BatchNorm2d BatchNorm3d",
    ("activation", "clamp"): "relu relu6 hardtanh",
    ("activation", "threshold"): "ThresholdReLU",
    ("activation", "gate"): "sigmoid hardsigmoid",
    ("activation", "per_channel"): "prelu Formula",
    ("activation", "plain"): "leaky_relu rrelu elu selu celu silu gelu mish hardswish softplus "
    "tanh log_sigmoid threshold clamp clip clamp_min clamp_max abs exp erf pow square sqrt "
    "log log1p",
    ("activation", "inverse"): "rsqrt reciprocal",
    ("sum", "add"): "add",
    ("sum", "subtract"): "sub rsub",
    ("product", "multiply"): "mul neg",
    ("product", "divide"): "div",
    ("product", "matrix"): "matmul mm bmm einsum linear conv1d conv2d conv3d",
    ("attention", "plain"): "scaled_dot_product_attention",
    ("average", "pool"): "avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    ("average", "reduce"): "mean",
    ("average", "total"): "sum",
    ("average", "overlap"): "col2im cumsum",
    ("average", "resize"): "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bilinear2d_aa "
    "upsample_bicubic2d upsample_bicubic2d_aa upsample_trilinear3d",
    ("maximum", "pool"): "max_pool1d max_pool2d max_pool3d "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    ("maximum", "reduce"): "amax",
    ("maximum", "select"): "maximum",
    ("move", "reshape"): "reshape view flatten unflatten squeeze unsqueeze",
    ("move", "concatenate"): "cat concat concatenate",
    ("move", "pad"): "pad constant_pad_nd",
    ("move", "cast"): "to type_as",
    ("move", "copy"): "alias clone contiguous requires_grad Marker SizeCheck",
    ("move", "plain"): "permute transpose t numpy_T stack chunk split split_with_sizes unbind "
    "getitem slice select index narrow expand repeat flip roll pixel_shuffle pixel_unshuffle "
    "channel_shuffle slice_scatter select_scatter unfold im2col index_select gather movedim "
    "moveaxis swapaxes swapdims mT repeat_interleave tile tensor_split as_strided",
    ("move", "dropout"): "dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout "
    "feature_alpha_dropout",
    ("constant", "size"): "size sym_size getattr zeros_like ones_like full_like new_zeros "
    "new_ones new_full",
    # These have no rule of their own, but can be part of an activation that is written out.
    ("unknown", "select"): "where masked_fill minimum",
    ("unknown", "compare"): "gt ge lt le",
    ("unknown", "softmax"): "softmax",  # nor has this, unless it weighs a signal
}
ENTRIES = {name: entry for entry, names in TABLE.items() for name in names.split()}
UNKNOWN = ("unknown", "plain")
BOTH_CLASSES = "both_classes"  # the layer that turns a single logit z into -z and z
CONTRAST = "contrast"  # the layer that subtracts one class's logit from all


def operation(node: fx.Node) -> str:
    """The name of the operator or the layer class that the node calls."""
    if node.op == "call_module":
        layer = node.meta["layer"]
        return "Formula" if isinstance(layer, fx.GraphModule) else type(layer).__name__
    return function_name(node.target) if node.op == "call_function" else node.op


def function_name(function: Any) -> str:
    """The same name, such as "relu", for aten.relu.default, aten.relu_.default and torch.relu."""
    return getattr(function, "__name__", "").partition(".")[0].strip("_")


def kind(node: fx.Node) -> str:
    """The operation's kind. A sum with a constant is a "shift", and such a product a "scale",
    or "linear" if it mixes entries. A division by anything but a constant is a "quotient"."""
    if not node.meta["data"]:
        return "constant"
    found, role = ENTRIES.get(operation(node), UNKNOWN)
    if operation(node) in ("where", "masked_fill"):  # a fixed choice only moves values
        condition: Any = node.args[0 if operation(node) == "where" else 1]
        return "unknown" if condition.meta["data"] else "move"
    if found not in ("sum", "product", "activation"):
        return found
    inputs = operands(node)
    if any(operand.meta["shape"] is None for operand in inputs):  # such as x.max().item()
        return "unknown"
    if role == "divide" and node.kwargs.get("rounding_mode"):
        return "unknown"
    if role == "divide" and node.args[1] in inputs:
        return "quotient"
    if len(inputs) != 1:
        return "unknown" if found == "activation" else found
    return "linear" if role == "matrix" else {"sum": "shift", "product": "scale"}.get(found, found)


def operands(node: fx.Node) -> list[fx.Node]:
    """The arguments that depend on the input, each as often as it is given."""
    found: list[fx.Node] = []
    fx.map_arg(node.args, found.append)
    return [operand for operand in found if operand.meta["data"]]


def role(node: fx.Node) -> str:
    return ENTRIES.get(operation(node), UNKNOWN)[1]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen operator's arguments by name, with their defaults, however the call was written."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def bounds(node: fx.Node) -> tuple[Any, Any] | None:
    """The interval that a ReLU, or one of its kin, holds its input in."""
    if role(node) == "threshold":
        return node.meta["layer"].low, node.meta["layer"].high
    if operation(node) == "hardtanh":
        return arguments(node)["min_val"], arguments(node)["max_val"]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(operation(node))


def sources(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values flow into this one."""
    return [source for source in node.all_input_nodes if source.meta["data"]]


def consumers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one's values, rather than its size."""
    return [user for user in node.users if user.meta["data"]]


def acts_on_channels(node: fx.Node) -> bool:
    """Whether the node is a layer with weights, whose units lie along dimension 1."""
    if kind(node) == "convolution":
        return role(node) != "transposed"  # whose weights lie the other way round
    return kind(node) == "dense" and len(node.meta["shape"]) == 2


def is_in_body(node: fx.Node) -> bool:
    """Whether a layer with weights is applied at many places: over a grid, or to each token.

    A dense layer that is applied once to each image belongs to the head.
    """
    return kind(node) == "convolution" or has_weights(node) and node.meta["shape"][:-1].numel() > 2


def is_stem(node: fx.Node) -> bool:
    """Whether a layer with weights is the first that the image meets."""
    while sources(node) and not has_weights(sources(node)[0]):
        node = sources(node)[0]
    return not sources(node)


def is_pointwise(node: fx.Node) -> bool:
    """Whether a layer with weights mixes channels only, be it dense or a 1 x 1 convolution."""
    return node.meta["layer"].weight.shape[2:].numel() == 1


def is_gate(node: fx.Node) -> bool:
    """Whether the node is a sigmoid that weighs another tensor, as in squeeze-and-excitation."""
    while kind(node) in ("move", "scale", "shift") and len(sources(node)) == 1:
        (node,) = sources(node)
    is_hard_sigmoid = role(node) == "clamp" and bounds(node) == (0, 6)  # relu6(x + 3) / 6
    return role(node) == "gate" or is_hard_sigmoid and kind(sources(node)[0]) == "shift"


def never_negative(node: fx.Node) -> bool:
    """Whether the node's values come from ReLUs by way of pooling, sums and reshaping only."""
    waiting, seen = [node], set()
    while waiting:
        node = waiting.pop()
        if node in seen or role(node) == "clamp" and bounds(node) in ((0, math.inf), (0, 6)):
            continue
        seen.add(node)
        adds = kind(node) == "sum" and role(node) == "add" and arguments(node)["alpha"] > 0
        keeps_sign = adds or kind(node) in ("maximum", "average", "move")
        may_undershoot = role(node) in ("pad", "resize")  # by a negative fill value, or a cubic
        tensors = [n for n in node.all_input_nodes if n.meta["shape"] is not None]
        has_constants = not all(tensor.meta["data"] for tensor in tensors)
        if not keeps_sign or may_undershoot or has_constants:
            return False
        waiting += sources(node)
    return True


def has_weights(node: fx.Node) -> bool:
    """Whether the node is one of the network's own convolutions or dense layers."""
    return kind(node) in ("convolution", "dense") and node.target not in (BOTH_CLASSES, CONTRAST)


def head_of(graph: fx.Graph) -> set[fx.Node]:
    """The nodes from the logits back to the last layers with weights, or to the last ReLUs."""
    head, waiting = set(), sources(graph.output_node())
    while waiting:
        if (node := waiting.pop()) not in head:
            head.add(node)
            waiting += [] if has_weights(node) or bounds(node) else sources(node)
    return head


def describe(node: fx.Node) -> str:
    if node.op == "call_module":
        return f"{node.target} ({operation(node)})"
    where = node.meta.get("scope")
    return "the output" if node.op == "output" else operation(node) + f" in {where}" * bool(where)
