"""Our StableHLO and torch-mlir's, both on XLA's CPU with its default options."""

import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch_mlir.extras import fx_importer
from torch_mlir.ir import DenseElementsAttr

import torch_kiln
from torch_kiln._compiler.backend.xla import compiled_by_xla, on_device
from torch_kiln._compiler.stablehlo import artifact_of

from ..harness import peer
from ..harness.matching import relative_error
from ..models.workloads import WORKLOADS
from .engines import OURS
from .races import Row, Settings, loaded
from .timing import median_seconds


def _call(program: bytes, x: torch.Tensor) -> Callable[[], Any]:
    run, buffers = compiled_by_xla(program, is_exact=False), [on_device(x)]
    return lambda: run(buffers)[0]


def _from_torch_mlir(model: torch.nn.Module, x: torch.Tensor) -> bytes:
    """XLA cannot read the resources in which its importer keeps weights."""

    def as_dense(data: Any, name: str, kind: Any) -> Any:
        return DenseElementsAttr.get(data, type=kind)

    with mock.patch.object(fx_importer, "DenseResourceElementsAttr", mock.Mock(get_from_buffer=as_dense)):
        return str(peer.emitted(model, [x], "stablehlo")).encode()


def on_xla(settings: Settings) -> Iterator[Row]:
    for name in settings.among(WORKLOADS):
        model, x = loaded(name), WORKLOADS[name].draw_input()
        calls = {OURS: _call(artifact_of(torch_kiln.lower(model, (x,), output_type="stablehlo")), x)}
        if not (error := relative_error(torch.tensor(calls[OURS]()), model(x))) < 1e-4:
            raise SystemExit(f"the lowered model is wrong, by {error:.1e} of the largest output")
        try:
            calls["torch-mlir"] = _call(_from_torch_mlir(model, x), x)
        except Exception as failure:
            print(f"torch-mlir fails: {type(failure).__name__}: {str(failure)[:300]}", file=sys.stderr)
        ms = {engine: time * 1e3 for engine, time in median_seconds(calls, settings.turns).items()}
        lead = ms["torch-mlir"] / ms[OURS] if "torch-mlir" in ms else ""
        yield {"Model": name, "torch-mlir": ms.get("torch-mlir", "fails"), OURS: ms[OURS], "Lead": lead}
