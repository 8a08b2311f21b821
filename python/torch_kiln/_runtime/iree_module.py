"""Runs the functions of an IREE module on the memory of torch tensors."""

import functools
import json
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree
import torch

from ..errors import ArgumentError, ExecutionError, _IndexOutOfRangeError

_ALIGNMENT = 64
# Workers that spin between kernels start the next one sooner than sleeping ones.
_SPIN_MICROSECONDS = 200
_DTYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64},
    **{"i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
}


@functools.cache
def _cpu() -> tuple[Any, Any]:
    """IREE's instance and its device, with one worker on each core that this process may use."""
    iree.flags.parse_flags(
        f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
        f"--task_topology_cpu_ids={','.join(map(str, allowed_cores()))}",
    )
    return iree.VmInstance(), iree.get_driver("local-task").create_default_device()


def allowed_cores() -> list[int]:
    """One logical CPU for each physical core in this process's affinity mask."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
                cores.setdefault(siblings.read(), cpu)
        except OSError:
            cores[str(cpu)] = cpu
    # An IREE executor has at most 64 workers.
    return list(cores.values())[:64]


def borrow(tensor: torch.Tensor) -> Any:
    """An IREE buffer view of the tensor's memory, or of a copy if IREE cannot read it in place."""
    tensor = tensor.detach().resolve_neg()
    if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return _cpu()[1].from_dlpack_capsule(
        torch.utils.dlpack.to_dlpack(tensor), memory_access=iree.MemoryAccess.ALL
    )


def narrowed(tensor: torch.Tensor, element: str) -> torch.Tensor:
    """The tensor with MLIR's element type `element`, which may have 32 bits for its 64."""
    if _DTYPES[element].itemsize == tensor.itemsize:
        return tensor
    result = tensor.to(_DTYPES[element])
    if not tensor.is_floating_point() and not torch.equal(result.long(), tensor):
        raise ArgumentError(
            "an int64 tensor holds values that do not fit int32, in which this TOSA computes; "
            "use a target with the int64 extension"
        )
    return result


def _failure(message: str) -> ExecutionError:
    return (_IndexOutOfRangeError if "out of range" in message else ExecutionError)(message)


class Function:
    """One function, with the manifest that kiln-runtime-interface gave it."""

    def __init__(self, context: Any, function: Any, lock: threading.Lock) -> None:
        self._context = context
        self._function = function
        self._lock = lock
        manifest = json.loads(function.reflection["kiln.manifest"])
        self.inputs: list[int] = manifest["inputs"]
        """Which of the program's inputs it reads."""
        self.outputs: list[int] = manifest["outputs"]
        """Which of the program's outputs it writes: all but the empty ones."""
        self.output_types = [(_DTYPES[element], shape) for element, shape in manifest["output_types"]]
        self._input_elements: list[str] = manifest["input_elements"]
        self._checks: list[str] = manifest["checks"]

    def borrow(self, index: int, tensor: torch.Tensor) -> Any:
        """The buffer view for the program's input number `index`."""
        return borrow(narrowed(tensor, self._input_elements[index]))

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        """Takes the buffer views of `self.inputs`, and fills freshly allocated tensors."""
        wide = {i for i in self.outputs if outputs[i].itemsize != self.output_types[i][0].itemsize}
        written = [outputs[i].to(self.output_types[i][0]) if i in wide else outputs[i] for i in self.outputs]
        if self._checks:
            written.append(torch.empty((), dtype=torch.int32, device="cpu"))
        arguments = iree.VmVariantList(len(inputs) + len(written))
        for view in inputs:
            arguments.push_ref(view)
        for tensor in written:
            arguments.push_ref(borrow(tensor).get_buffer())
        try:
            with self._lock:
                self._context.invoke(self._function, arguments, iree.VmVariantList(len(written)))
        except (RuntimeError, ValueError, IndexError) as error:
            assertion = re.search(r"FAILED_PRECONDITION; (.*?)(; |\n|$)", str(error))
            raise _failure(assertion[1] if assertion else f"IREE failed: {error}") from None
        if self._checks and (status := int(written[-1])):
            raise _failure(self._checks[status - 1])
        for index in wide:
            outputs[index].copy_(written[self.outputs.index(index)])


def load_functions(flatbuffer: bytes, *names: str) -> list[Function]:
    instance, device = _cpu()
    module = iree.VmModule.copy_buffer(instance, flatbuffer)
    context = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])
    # A context runs one call at a time.
    lock = threading.Lock()
    return [Function(context, module.lookup_function(name), lock) for name in names]
