"""`lower`: from a model to a portable MLIR module."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch_mlir.ir as ir

from ._capture import Captured, Model, capture
from ._capture.weights import Weight
from ._import import import_graph, new_context
from ._inline import inline_weights
from ._iree import FINISH_FOR_IREE, compile_and_load, numbered_weights, run_prepare
from ._native import run_pipeline
from ._tosa import TARGET_ATTRIBUTE, TosaTarget, tosa_pipeline, tosa_target_for
from .errors import ArgumentError, LoweringError

_LOG = logging.getLogger("torch_kiln")
_LINALG_PIPELINE = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_OUTPUT_TYPES = {
    "torch": "torch",
    "linalg": "linalg",
    "linalg_on_tensors": "linalg",
    "raw": "raw",
    "tosa": "tosa",
}


def output_type_named(name: Any) -> str:
    """Accepts any letter case, and `-` for `_`."""
    spelled = str(getattr(name, "value", name)).lower().replace("-", "_")
    if spelled in _OUTPUT_TYPES:
        return _OUTPUT_TYPES[spelled]
    if spelled in ("stablehlo", "mhlo"):
        raise ArgumentError(
            f"torch-kiln does not emit {spelled}. Use output_type='linalg' or 'tosa' for portable IR, "
            "backend='cpu' to run the model, or torch_mlir.fx.export_and_import for StableHLO"
        )
    raise ArgumentError(f"unknown output_type {name!r}; use 'torch', 'linalg', 'tosa' or 'raw'")


def _passes(output_type: str, legal_ops: Collection[str]) -> list[str]:
    if output_type == "torch":
        option = f"{{backend-legal-ops={','.join(legal_ops)}}}" if legal_ops else ""
        return [f"torchdynamo-export-to-torch-backend-pipeline{option}"]
    return [_LINALG_PIPELINE] if output_type == "linalg" else []


def _prepared_weights(captured: Captured, lowered: str) -> list[Weight]:
    """Runs the module's @prepare."""
    alone = run_pipeline(lowered, "symbol-privatize{exclude=prepare}", "symbol-dce", *FINISH_FOR_IREE)
    (prepare,) = compile_and_load(alone, "none", "prepare")
    results = run_prepare(prepare, numbered_weights(captured))
    return [Weight(f"prepared{index}", result) for index, result in enumerate(results)]


def lower_captured(
    functions: Mapping[str, Captured],
    output_type: str,
    legal_ops: Collection[str] = (),
    external_weights: bool = False,
    tosa_target: TosaTarget | None = None,
) -> ir.Module:
    passes = _passes(output_type, legal_ops)
    if output_type == "tosa":
        if len(functions) != 1:
            raise ArgumentError("a TOSA module holds one graph; lower each method by itself")
        passes = [
            tosa_pipeline(tosa_target or TosaTarget(), *([] if external_weights else ["prepare-weights"]))
        ]
    context = new_context()
    module = ir.Module.create(ir.Location.unknown(context))
    for name, captured in functions.items():
        if captured.interface.mutated:
            raise LoweringError(
                "the model changes an input or a buffer in place, which a module with the model's plain "
                "signature cannot express. Call model.eval() if it is in training mode, or use compile"
            )
        text = run_pipeline(import_graph(captured), *passes)
        lowered = ir.Module.parse(text, context)
        *prepare, function = lowered.body.operations
        weights = captured.weights
        if prepare and prepare[0].type.results:
            weights = weights + _prepared_weights(captured, text)
        with context:
            if not external_weights:
                inline_weights(function, weights, output_type)
            function.attributes["sym_name"] = ir.StringAttr.get(name)
        module.body.append(function)
        if output_type == "tosa":
            for key in {TARGET_ATTRIBUTE, "tosa.target_env"}.intersection(lowered.operation.attributes):
                module.operation.attributes[key] = lowered.operation.attributes[key]
            _LOG.info("TOSA target: %s", module.operation.attributes[TARGET_ATTRIBUTE].value)
    return module


def lower(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    output_type: str = "torch",
    tosa_target: TosaTarget | str | None = None,
    dynamic_shapes: Any = None,
    external_weights: bool = False,
) -> ir.Module:
    """Lowers `model` to a module whose @forward takes and returns its tensors, flattened in order.

    `output_type` is "torch", "linalg", "tosa", or "raw" for the torch dialect as imported.
    `dynamic_shapes` is as for `torch.export.export`. With `external_weights` the weights are
    further arguments, each with its name in a `kiln.weight` attribute; otherwise the module holds them.
    A TOSA module names its target in its `kiln.tosa_target` attribute.
    """
    output_type = output_type_named(output_type)
    target = tosa_target_for(output_type, tosa_target)
    source = Model(model)
    captured = capture(source, source.required_examples(args, kwargs), source.dynamic_shapes(dynamic_shapes))
    return lower_captured(
        {"forward": captured}, output_type, external_weights=external_weights, tosa_target=target
    )
