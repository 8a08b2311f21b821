"""Each engine turns a model and an example into the call that its users make."""

import copy
import functools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.compiler
import torch
from torch.export import Dim

import torch_kiln
from torch_kiln._cli.roofline import run_on_iree

from ..harness import peer
from ..harness.outcome import quietly

Call = Callable[[torch.Tensor], Any]
OURS = "torch-kiln"
_BEST_IREE_FLAGS = [
    *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"),
    *("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O2", "--iree-global-opt-data-tiling"),
    *("--iree-global-opt-use-im2col-for-convs", "--iree-llvmcpu-stack-allocation-limit=262144"),
]
WORKER_STACK_FLAG = "--task_worker_stack_size=524288"
"""torch-mlir's ViT overflows IREE's default stack. It must be set before the first device opens."""


@dataclass
class Subject:
    model: torch.nn.Module
    example: torch.Tensor
    is_length_dynamic: bool = False

    @property
    def dynamic_shapes(self) -> Any:
        return ({1: Dim("length", max=512)},) if self.is_length_dynamic else None

    @functools.cached_property
    def onnx_file(self) -> str:
        self._folder = tempfile.TemporaryDirectory(prefix="kiln-benchmark-")
        path = str(Path(self._folder.name, "model.onnx"))
        with quietly():
            # It takes NumPy views of the weights, which an Executable would then check at each call.
            torch.onnx.export(
                copy.deepcopy(self.model),
                (self.example,),
                path,
                dynamic_shapes=self.dynamic_shapes,
                verbose=False,
            )
        return path


def _inductor(subject: Subject) -> Call:
    torch._inductor.config.freezing = True
    torch.compiler.reset()
    example = subject.example.clone()
    if subject.is_length_dynamic:
        torch._dynamo.mark_dynamic(example, 1, min=2, max=512)
    compiled = torch.compile(subject.model)
    compiled(example)
    return compiled


def _onnx_runtime(subject: Subject) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(subject.onnx_file, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x.numpy()})[0]


def imported_openvino() -> Any:
    # Otherwise importing it reports to its makers.
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino

    return openvino


def on_openvino(model: Any, **options: str) -> Call:
    threads = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = imported_openvino().Core().compile_model(model, "CPU", threads | options)
    return lambda x: compiled(x.numpy(), share_outputs=True)[0]


def _torch_mlir(subject: Subject) -> Call:
    module = peer.emitted(subject.model, [subject.example], "linalg-on-tensors", subject.dynamic_shapes)
    with tempfile.NamedTemporaryFile(suffix=".mlirbc") as file:
        module.operation.write_bytecode(file)
        file.flush()
        call = run_on_iree(iree.compiler.compile_file(file.name, extra_args=_BEST_IREE_FLAGS))
    return lambda x: call(x.numpy()).to_host()


ENGINES: dict[str, Callable[[Subject], Call]] = {
    "eager": lambda subject: subject.model,
    "torch.compile": _inductor,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": lambda subject: on_openvino(subject.onnx_file, INFERENCE_PRECISION_HINT="f32"),
    "torch-mlir": _torch_mlir,
    OURS: lambda x: torch_kiln.compile(x.model, (x.example,), dynamic_shapes=x.dynamic_shapes),
}
