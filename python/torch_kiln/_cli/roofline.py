"""The limits of this CPU: how fast its threads multiply and add, and how fast they read memory."""

import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np

from .._compiler.backend.targets import CPUS, toolchain_for
from .._runtime.devices import instance
from .._runtime.hardware import thread_count
from .._runtime.opening import open_device
from ..errors import ExecutionError

# Enough independent sums to hide the latency of two pipes, within sixteen registers.
_SUMS, _ITEMS_PER_THREAD = 12, 64
_MULTIPLYING_STEPS, _READ_BYTES = 100_000, 1 << 28
_KERNEL = """
stream.executable private @limit {{
  stream.executable.export public @limit workgroups() -> (index, index, index) {{
    %one = arith.constant 1 : index
    %items = arith.constant {items} : index
    stream.return %items, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @limit(%given: !stream.binding, %result: !stream.binding) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %steps = arith.constant {steps} : index
      %size = arith.constant {size} : index
      %in = stream.binding.subspan %given[%zero] : !stream.binding -> memref<{length}xf32>
      %out = stream.binding.subspan %result[%zero] : !stream.binding -> memref<{size}xf32>
      %item = stream.dispatch.workgroup.id[0] : index
      %before = arith.muli %item, %steps : index
      %factor = vector.load %in[%zero] : memref<{length}xf32>, {vector}
      {loads}
      %totals:{count} = scf.for %step = %zero to %steps step %one iter_args({carried}) -> ({types}) {{
        %row = arith.addi %before, %step : index
        %start = arith.muli %row, %size : index
        {updates}
        scf.yield {updated} : {types}
      }}
      {stores}
      return
    }}
  }}
}}
func.func @main(%given: tensor<{length}xf32>) -> tensor<{size}xf32> {{
  %sums = flow.dispatch @limit::@limit(%given) : (tensor<{length}xf32>) -> tensor<{size}xf32>
  return %sums : tensor<{size}xf32>
}}
"""


def _device() -> Any:
    return open_device("cpu", threads=thread_count()).hal


def run_on_iree(binary: bytes) -> Callable[..., Any]:
    """A plain IREE module, on the threads that torch-kiln uses."""
    module = iree.runtime.VmModule.copy_buffer(instance(), binary)
    modules = [iree.runtime.create_hal_module(instance(), _device()), module]
    context = iree.runtime.VmContext(instance(), modules)
    return iree.runtime.FunctionInvoker(context, _device(), module.lookup_function("main"))


def _probe(reads: bool) -> tuple[Callable[[], Any], int]:
    """A call that adds 1 to each sum at each step, and how many additions that makes."""
    toolchain = toolchain_for("cpu")
    lanes, items = CPUS[toolchain.target.name].vector_bits // 32, _ITEMS_PER_THREAD * thread_count()
    size, vector = lanes * _SUMS, f"vector<{lanes}xf32>"
    steps = _READ_BYTES // (4 * size * items) if reads else _MULTIPLYING_STEPS
    length = size * steps * items if reads else size

    def each(text: str, separator: str = "\n") -> str:
        return separator.join(text.replace("N", str(n)) for n in range(_SUMS))

    def load(name: str, place: str) -> str:
        return f"%{name} = vector.load %in[%{place}] : memref<{length}xf32>, {vector}\n"

    read = "%placeN = arith.addi %start, %atN : index\n" + load("termN", "placeN")
    fma = f"%nextN = vector.fma %sumN, %factor, %{'termN' if reads else 'factor'} : {vector}"
    places = "".join(f"%at{n} = arith.constant {n * lanes} : index\n" for n in range(_SUMS))
    source = _KERNEL.format(
        **{"items": items, "steps": steps, "size": size, "length": length, "vector": vector, "count": _SUMS},
        loads=places + each(load("firstN", "atN")),
        carried=each("%sumN = %firstN", ", "),
        types=each(vector, ", "),
        updates=each(read * reads + fma),
        updated=each("%nextN", ", "),
        stores=each(f"vector.store %totals#N, %out[%atN] : memref<{size}xf32>, {vector}"),
    )
    main = run_on_iree(iree.compiler.compile_str(source, input_type="none", extra_args=toolchain.flags))
    call = functools.partial(main, iree.runtime.asdevicearray(_device(), np.ones(length, np.float32)))
    if (call().to_host() != steps + 1).any():
        raise ExecutionError("the kernel that measures the CPU skipped steps")
    return call, size * steps * items


@functools.cache
def multiply_adds() -> tuple[Callable[[], Any], int]:
    """A call that does nothing else on all threads, and its number of floating-point operations."""
    call, additions = _probe(reads=False)
    return call, 2 * additions


def memory_reads() -> tuple[Callable[[], Any], int]:
    """A call that reads far more than the caches hold, and its number of bytes."""
    call, additions = _probe(reads=True)
    return call, 4 * additions


@dataclass(frozen=True)
class Roofline:
    operations_per_second: float
    bytes_per_second: float

    @classmethod
    @functools.cache
    def measured(cls) -> "Roofline":
        probes = multiply_adds(), memory_reads()
        return cls(*(count / min(timeit.repeat(call, number=1, repeat=3)) for call, count in probes))

    def seconds(self, operations: int, moved_bytes: int) -> float:
        """The least that such work takes, unless its data is in a cache."""
        return max(operations / self.operations_per_second, moved_bytes / self.bytes_per_second)
