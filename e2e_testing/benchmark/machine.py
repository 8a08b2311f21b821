"""The limits of the machine: its multiply-adds, and its memory."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np
import torch

from torch_kiln._compiler.backend.targets import CPUS, toolchain_for
from torch_kiln._runtime.devices import instance
from torch_kiln._runtime.hardware import thread_count
from torch_kiln._runtime.opening import open_device

# Enough independent sums to hide the latency of two pipes, within sixteen registers.
_SUMS, _STEPS, _ITEMS_PER_THREAD = 12, 100_000, 64
_KERNEL = """
stream.executable private @peak {{
  stream.executable.export public @peak workgroups() -> (index, index, index) {{
    %one = arith.constant 1 : index
    %items = arith.constant {items} : index
    stream.return %items, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @peak(%given: !stream.binding, %result: !stream.binding) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %steps = arith.constant {steps} : index
      %in = stream.binding.subspan %given[%zero] : !stream.binding -> memref<{size}xf32>
      %out = stream.binding.subspan %result[%zero] : !stream.binding -> memref<{size}xf32>
      %factor = vector.load %in[%zero] : memref<{size}xf32>, {vector}
      {loads}
      %totals:{count} = scf.for %step = %zero to %steps step %one iter_args({carried}) -> ({types}) {{
        {updates}
        scf.yield {updated} : {types}
      }}
      {stores}
      return
    }}
  }}
}}
func.func @main(%given: tensor<{size}xf32>) -> tensor<{size}xf32> {{
  %sums = flow.dispatch @peak::@peak(%given) : (tensor<{size}xf32>) -> tensor<{size}xf32>
  return %sums : tensor<{size}xf32>
}}
"""


def run_on_iree(binary: bytes) -> Callable[..., Any]:
    """A plain IREE module, on the threads that torch-kiln uses."""
    device = open_device("cpu", threads=thread_count()).hal
    module = iree.runtime.VmModule.copy_buffer(instance(), binary)
    context = iree.runtime.VmContext(instance(), [iree.runtime.create_hal_module(instance(), device), module])
    return iree.runtime.FunctionInvoker(context, device, module.lookup_function("main"))


@functools.cache
def multiply_adds() -> tuple[Callable[[], Any], int]:
    """A call that does nothing else on all threads, and its number of floating-point operations."""
    toolchain = toolchain_for("cpu")
    lanes, items = CPUS[toolchain.target.name].vector_bits // 32, _ITEMS_PER_THREAD * thread_count()
    size, vector = lanes * _SUMS, f"vector<{lanes}xf32>"

    def each(text: str, separator: str = "\n") -> str:
        return separator.join(text.replace("N", str(n)) for n in range(_SUMS))

    typed = f": memref<{size}xf32>, {vector}"
    places = "".join(f"%at{n} = arith.constant {n * lanes} : index\n" for n in range(_SUMS))
    source = _KERNEL.format(
        **{"items": items, "steps": _STEPS, "size": size, "vector": vector, "count": _SUMS},
        loads=places + each(f"%firstN = vector.load %in[%atN] {typed}"),
        carried=each("%sumN = %firstN", ", "),
        types=each(vector, ", "),
        updates=each(f"%nextN = vector.fma %sumN, %factor, %factor : {vector}"),
        updated=each("%nextN", ", "),
        stores=each(f"vector.store %totals#N, %out[%atN] {typed}"),
    )
    call = run_on_iree(iree.compiler.compile_str(source, input_type="none", extra_args=toolchain.flags))
    given = np.ones(size, np.float32)
    if (call(given).to_host() != _STEPS + 1).any():
        raise SystemExit("the kernel that measures the peak skipped steps")
    return functools.partial(call, given), 2 * size * _STEPS * items


def memory_reads() -> tuple[Callable[[], Any], int]:
    """A call that reads far more than the caches hold, and its number of bytes."""
    block = torch.ones(1 << 27)
    return block.sum, block.nbytes


def description() -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"cpu": name and name[1], "target": toolchain_for("cpu").target.name, "threads": thread_count()}
