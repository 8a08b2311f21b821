"""`quantize`: a float model to int8. Only calling it needs torchao."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ...errors import ArgumentError, KilnError
from ..backend.targets import toolchain_for
from ..compile import route_named
from ..tosa import TosaTarget
from .exporting import Batch


def quantize(
    model: Any, batches: Iterable[Any], *, output_type: str = "linalg", target: str | None = None
) -> torch.fx.GraphModule:
    """A copy of `model` for inference, whose convolutions and linear layers multiply int8.

    `batches` are typical inputs, from which the ranges of the activations are taken. Each is a tensor, a
    tuple of arguments, or a dict of keywords. `output_type` and `target` are those that the result will be
    compiled with.
    """
    if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
        raise ArgumentError(
            f"batches must be an iterable of inputs, such as [x], not a {type(batches).__name__}"
        )

    def as_calls() -> Iterator[Batch]:
        for batch in batches:
            if isinstance(batch, Mapping):
                yield (), dict(batch)
            else:
                yield (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}

    return quantized(model, as_calls(), output_type, target)


def quantized(
    model: Any, batches: Iterator[Batch], output_type: str, target: str | None
) -> torch.fx.GraphModule:
    toolchain = toolchain_for("cpu", target)
    for_tosa = isinstance(route_named(output_type, None, toolchain), TosaTarget)
    try:
        from .quantizer import Recipe, calibrated
    except ModuleNotFoundError as error:
        raise KilnError(f"quantising needs {error.name}: pip install 'torch-kiln[quantize]'") from None
    features = set(toolchain.target.features)
    is_x86 = "avx2" in features and not for_tosa
    # Without VNNI, x86's instruction for bytes is exact only for such weights.
    has_seven_bits = is_x86 and not features & {"avx_vnni", "avx512_vnni"}
    return calibrated(
        model, batches, Recipe(for_tosa, torch.uint8 if is_x86 else torch.int8, 63 if has_seven_bits else 127)
    )
