"""Reports what the benchmark's models ask of a CUDA GPU at batch 1. It needs no GPU."""

import argparse
import zlib
from typing import Any

import torch

import torch_kiln

from ..harness.cuda_stand_in import bytes_read
from ..harness.ptx import usage_of
from ..models.workloads import WORKLOADS

# Those of an sm_80's multiprocessor.
_REGISTERS, _THREADS = 65536, 2048


def _row(name: str, dtype: torch.dtype) -> list[Any]:
    model, batch = WORKLOADS[name].load(), WORKLOADS[name].draw_input()
    on_cpu: Any = torch_kiln.compile(model, (batch,), target="x86-64-v3")
    cpu_kernels = zlib.decompress(on_cpu._main_program().code.source).count(b'"flow.dispatch"')
    model, batch = model.to(dtype), batch.to(dtype) if batch.is_floating_point() else batch
    compiled = torch_kiln.compile(model, (batch,), backend="cuda", target="sm_80")
    read, usages = bytes_read(compiled, [batch]), usage_of(compiled).values()
    registers = max(usage.registers for usage in usages)
    occupancy = f"{min(_REGISTERS / registers / _THREADS, 1):.0%}"
    spilled = sum(usage.spilled_bytes for usage in usages)
    return [name, cpu_kernels, len(read), round(sum(read) / 1e6), registers, occupancy, spilled]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m e2e_testing.benchmark.gpu_kernels", description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float16")
    dtype = getattr(torch, parser.parse_args().dtype)
    titles = [
        "Model",
        "CPU kernels",
        "CUDA kernels",
        "MB read",
        "Most registers",
        "Occupancy",
        "Spilled bytes",
    ]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in WORKLOADS:
        print("|", " | ".join(map(str, _row(name, dtype))), "|", flush=True)


if __name__ == "__main__":
    main()
