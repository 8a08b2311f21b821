"""Tells torchao's PT2E flow which tensors to quantise, and runs it."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantizer as specs
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from ...errors import ArgumentError
from .batch_norms import op_of
from .exporting import Batch, copied, exported

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
# The positions of the activations and of the weight, and the weight's axis of outputs.
_CONVOLUTIONS = dict.fromkeys((aten.conv1d, aten.conv2d, aten.conv3d), (0, 1, 0))
_MATMULS = {aten.linear: (0, 1, 0), aten.mm: (0, 1, 1), aten.matmul: (0, 1, 1), aten.addmm: (1, 2, 1)}
# For TOSA: ops that keep their input's scale, ops that need one of their own, and the clamps that join those.
_MOVES = {
    aten.view,
    aten._unsafe_view,
    aten.reshape,
    aten.flatten,
    aten.permute,
    aten.transpose,
    aten.squeeze,
    aten.unsqueeze,
}
_MOVES |= {aten.slice, aten.select, aten.clone, aten.contiguous, aten.dropout, aten.max_pool2d}
_CLAMPS = {aten.relu, aten.relu6, aten.hardtanh}
_INTEGER_OPS = {aten.add, aten.sub, aten.mul, aten.cat, aten.mean, aten.avg_pool2d, aten.adaptive_avg_pool2d}
_INTEGER_OPS |= {aten.sigmoid, aten.tanh, aten.silu, aten.gelu, aten.hardswish, aten.hardsigmoid, *_CLAMPS}
_SMALLEST_SCALE = 2.0**-32
_BY_TOKEN = "kiln_by_token"


@dataclass(frozen=True)
class Recipe:
    is_integer_only: bool
    """Whether all scales are static, and the ops between the layers are quantised too."""
    has_integer_ends: bool
    """Whether the inputs and outputs are quantised, whatever reads or computes them."""
    activations: torch.dtype
    largest_weight: int


def _annotation(node: Node) -> Any:
    return node.meta.setdefault("quantization_annotation", specs.QuantizationAnnotation(_annotated=True))


def _is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


class _Quantizer(specs.Quantizer):
    """An activation is quantised where it is computed, so that residual connections read bytes too."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._quantised = recipe, set[Node]()
        limits, observer = (
            torch.iinfo(recipe.activations),
            pt2e.HistogramObserver.with_args(eps=_SMALLEST_SCALE),
        )
        self._activations = specs.QuantizationSpec(
            recipe.activations, observer, limits.min, limits.max, torch.per_tensor_affine
        )
        self.layers = 0

    def _quantise(self, node: Node, like: Node | None = None) -> None:
        if node not in self._quantised:
            self._quantised.add(node)
            _annotation(node).output_qspec = specs.SharedQuantizationSpec(like) if like else self._activations

    def _quantise_after_clamp(self, node: Node) -> None:
        end = node
        while len(end.users) == 1 and op_of(end := next(iter(end.users))) in _MOVES:
            pass
        self._quantise(end if op_of(end) in _CLAMPS else node)

    def _suits_all_readers(self, x: Node) -> bool:
        """Others, such as comparisons, could magnify the rounding."""
        if self._recipe.is_integer_only:
            return set(map(op_of, x.users)) <= {*_CONVOLUTIONS, *_MATMULS, *_MOVES, *_INTEGER_OPS}
        return x.op != "placeholder" and set(map(op_of, x.users)) <= {*_CONVOLUTIONS, aten.add}

    def _annotate_layer(self, node: Node, x: Any, weight: Any, axis: int) -> None:
        if (
            (weight.args[0] if op_of(weight) is aten.view else weight).op != "get_attr"
            or x.op == "get_attr"
            or (op_of(node) in _MATMULS and weight.meta["val"].dim() != 2)
        ):
            return
        most, observer = (
            self._recipe.largest_weight,
            pt2e.PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE),
        )
        _annotation(node).input_qspec_map[weight] = specs.QuantizationSpec(
            torch.int8, observer, -most, most, torch.per_channel_symmetric, ch_axis=axis
        )
        self.layers += 1
        if op_of(node) in _MATMULS and not self._recipe.is_integer_only:
            node.meta[_BY_TOKEN] = True
            return
        if self._suits_all_readers(x):
            self._quantise(x)
        elif x not in self._quantised:
            _annotation(node).input_qspec_map[x] = self._activations
        if self._recipe.is_integer_only:
            self._quantise_after_clamp(node)

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in filter(_is_float32, model.graph.nodes):
            if node.op == "placeholder" and self._recipe.has_integer_ends:
                self._quantise(node)
            inputs = list(filter(_is_float32, node.all_input_nodes))
            if layer := (_CONVOLUTIONS | _MATMULS).get(op_of(node)):
                self._annotate_layer(node, node.args[layer[0]], node.args[layer[1]], layer[2])
            elif self._recipe.is_integer_only and inputs and self._quantised.issuperset(inputs):
                if op_of(node) in _MOVES or (op_of(node) is aten.pad and not any(node.args[3:])):
                    self._quantise(node, like=inputs[0])
                elif op_of(node) in _INTEGER_OPS and node not in self._quantised:
                    self._quantise_after_clamp(node)
        if self._recipe.has_integer_ends:
            for node in filter(_is_float32, model.graph.output_node().all_input_nodes):
                self._quantise(node)
        return model

    def validate(self, model: GraphModule) -> None:
        if not self.layers:
            raise ArgumentError("the model has no float32 convolution or linear layer to quantise")


def _rounded_by_token(x: Any, dtype: torch.dtype) -> Any:
    """Each row gets its own scale at run time, so that one token's outliers do not coarsen the others."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    limits = torch.iinfo(dtype)
    scale = ((high - low) / 255).clamp(min=_SMALLEST_SCALE)
    grid = scale, (limits.min - low / scale).round().int(), limits.min, limits.max, dtype
    levels = decomposed.quantize_per_token.default(x, *grid)
    return decomposed.dequantize_per_token.default(levels, *grid, torch.float32)


def _quantise_tokens(model: GraphModule, dtype: torch.dtype) -> None:
    """PT2E's own dynamic scales are for whole tensors."""
    rounded: dict[Node, Node] = {}
    for node in [node for node in model.graph.nodes if node.meta.get(_BY_TOKEN)]:
        position = _MATMULS[op_of(node)][0]
        if (x := node.args[position]) not in rounded:
            with model.graph.inserting_before(node):
                rounded[x] = _rounded_by_token(torch.fx.Proxy(x), dtype).node
        node.update_arg(position, rounded[x])
    model.recompile()


def _round_biases(model: GraphModule) -> None:
    """A bias that is a whole number in the scale of the sums is the convolution's own in TOSA."""
    for node in [x for x in model.graph.nodes if op_of(x) in _CONVOLUTIONS and len(x.args) > 2]:
        x, weight, bias = node.args[:3]
        is_integer = (op_of(x), op_of(weight)) == (
            decomposed.dequantize_per_tensor,
            decomposed.dequantize_per_channel,
        )
        if is_integer and bias and bias.op == "get_attr":
            scales, real = (operator.attrgetter(y.target)(model) for y in (weight.args[1], bias))
            unit = scales.double() * x.args[1]
            model.register_buffer(name := f"{node.name}_rounded_bias", ((real / unit).round() * unit).float())
            with model.graph.inserting_before(node):
                node.update_arg(2, model.graph.get_attr(name))
    model.graph.eliminate_dead_code()


@torch.no_grad()
def calibrated(model: Any, batches: Iterator[Batch], recipe: Recipe) -> GraphModule:
    if (first := next(batches, None)) is None:
        raise ArgumentError("quantising needs at least one batch")
    observed = prepare_pt2e(exported(model, first, recipe.is_integer_only), _Quantizer(recipe))
    for number, (args, kwargs) in enumerate(map(copied, itertools.chain([first], batches))):
        try:
            observed(*args, **kwargs)
        except Exception as error:
            raise ArgumentError(
                f"calibrating fails on batch {number}: {type(error).__name__}: {error}"
            ) from error
    result = convert_pt2e(observed)
    if recipe.is_integer_only:
        _round_biases(result)
    _quantise_tokens(result, recipe.activations)
    # PT2E forbids these, though the mode no longer matters.
    del result.train, result.eval
    return result.eval()
