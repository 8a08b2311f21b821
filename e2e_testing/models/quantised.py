"""Quantises models with torchao."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack


def _x86(**options: bool) -> Any:
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def _xnnpack(**options: bool) -> Any:
    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**options))


QUANTIZERS: dict[str, Callable[[], Any]] = {
    "x86": _x86,
    "x86_dynamic": lambda: _x86(is_dynamic=True),
    "xnnpack": lambda: _xnnpack(is_per_channel=True),
    "xnnpack_per_tensor": _xnnpack,
    "xnnpack_dynamic": lambda: _xnnpack(is_per_channel=True, is_dynamic=True),
}


@torch.no_grad()
def pt2e(
    model: torch.nn.Module, quantizer: str, batches: Iterable[torch.Tensor], dynamic_shapes: Any = None
) -> torch.nn.Module:
    """Calibrated on `batches`."""
    batches = list(batches)
    exported = torch.export.export(copy.deepcopy(model), (batches[0],), dynamic_shapes=dynamic_shapes)
    graph = exported.module()
    # The x86 quantizer fails on a layer whose result is not used.
    graph.graph.eliminate_dead_code()
    observed = prepare_pt2e(graph, QUANTIZERS[quantizer]())
    for batch in batches:
        observed(batch)
    return convert_pt2e(observed)


def weight_only(model: torch.nn.Module, bits: int, group: int = 32) -> torch.nn.Module:
    """Linear layers and embeddings, in place. int8 has a scale for each row, and int4 for each group."""
    by_row = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
    by_group = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group))
    linear = ao.Int8WeightOnlyConfig(set_inductor_config=False) if bits == 8 else by_group
    ao.quantize_(model, linear)
    ao.quantize_(model, by_row, lambda layer, _: isinstance(layer, torch.nn.Embedding))
    return model


def recommended(model: Any, bits: int) -> Any:
    """A Hugging Face language model in place, by the best scheme of 8 or 4 bits that runs on integers."""
    by_row = ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0))
    by_group = ao.Int8DynamicActivationIntxWeightConfig(
        torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC, weight_scale_dtype=torch.float16
    )
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embedding.weight is head.weight
    ao.quantize_(head, by_row)
    ao.quantize_(
        model,
        by_row if bits == 8 else by_group,
        lambda layer, _: isinstance(layer, torch.nn.Linear) and layer is not head,
    )
    if tied:
        # quantize_ gives each layer a weight of its own.
        embedding.weight = head.weight
    else:
        ao.quantize_(embedding, ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), lambda *_: True)
    return model


def stored_bytes(model: torch.nn.Module) -> int:
    """Of the parameters, with int4 packed two to a byte and without zero points that are all 0."""

    def size(weight: Any) -> int:
        if not isinstance(weight, ao.IntxUnpackedToInt8Tensor):
            return weight.nbytes
        integers = weight.qdata.numel() + (weight.zero_point.numel() if weight.zero_point.any() else 0)
        return integers // (2 if weight.target_dtype == torch.int4 else 1) + weight.scale.nbytes

    return sum(map(size, model.parameters()))
