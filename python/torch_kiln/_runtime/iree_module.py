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

from ..errors import ExecutionError, _IndexOutOfRangeError

_ALIGNMENT = 64
# Workers that spin between kernels start the next one sooner than sleeping ones.
_SPIN_MICROSECONDS = 200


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
        self.types: list[tuple[str, list[int]]] = manifest["types"]
        self._checks: list[str] = manifest["checks"]

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        """Takes the buffer views of `self.inputs`, and fills freshly allocated tensors."""
        written = [outputs[index] for index in self.outputs]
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


def load_functions(flatbuffer: bytes, *names: str) -> list[Function]:
    instance, device = _cpu()
    module = iree.VmModule.copy_buffer(instance, flatbuffer)
    context = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])
    # A context runs one call at a time.
    lock = threading.Lock()
    return [Function(context, module.lookup_function(name), lock) for name in names]
