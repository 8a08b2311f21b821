"""Checks the barriers in the IR of GPU kernels, since a missing one can pass on lavapipe.

A write that comes too soon after a read depends on addresses, so the PTX interpreter looks for those.
"""

from collections.abc import Iterator
from typing import Any

from torch_kiln._support.generic_ir import children, operations, parsed

_OF_THE_THREAD = {"gpu.thread_id", "gpu.shuffle", "memref.atomic_rmw", "memref.alloca"}
_WRITES = {"memref.store", "vector.store", "gpu.subgroup_mma_store_matrix"}
_READS = {"memref.load", "vector.load", "nvgpu.ldmatrix", "gpu.subgroup_mma_load_matrix"}


def _varying(kernel: Any) -> set[Any]:
    """The values that may differ between the threads of a workgroup."""
    values: set[Any] = set()
    ops, count = operations(kernel), -1
    while count < (count := len(values)):
        for op in ops:
            if op.name not in _OF_THE_THREAD and values.isdisjoint(op.operands):
                continue
            values.update(op.results)
            if op.name == "scf.for":
                counter, *carried = op.regions[0].blocks[0].arguments
                values.update(carried if values.isdisjoint(op.operands[:3]) else [counter, *carried])
            elif op.name == "scf.yield":
                values.update(op.parent.results)
                if op.parent.name == "scf.for":
                    values.update(op.parent.regions[0].blocks[0].arguments[1:])
    return values


def _divergent(kernel: Any) -> Iterator[str]:
    varying = _varying(kernel)
    for op in operations(kernel):
        steering = op.operands[:3] if op.name == "scf.for" else op.operands
        is_divergent = op.regions and varying.intersection(steering)
        if is_divergent and any(inner.name == "gpu.barrier" for inner in operations(op)):
            yield f"only some threads reach a barrier in {op.name}"


def _shared(op: Any) -> set[Any]:
    return {x for x in op.operands if "address_space<workgroup>" in str(x.type)}


def _unpublished(ops: list[Any], written: set[Any], copied: set[Any], problems: list[str]) -> set[Any]:
    """The shared buffers that have been written since the last barrier, after `ops`."""
    for op in ops:
        if op.name == "gpu.barrier":
            written = set()
        elif op.name in _WRITES:
            written = written | _shared(op)
        elif op.name == "nvvm.cp.async.wait.group":
            written = written | copied
        elif op.name in _READS and written & _shared(op):
            problems.append(f"{op.name} reads shared memory that was written since the last barrier")
        elif op.name == "scf.for":
            # The second step meets what the first has left.
            for _ in range(2):
                written = _unpublished(children(op), written, copied, problems)
        elif op.regions:
            arms = [[x.operation for block in region for x in block] for region in op.regions]
            written = set().union(*(_unpublished(arm, written, copied, problems) for arm in arms))
    return written


def barrier_problems(source: str) -> list[str]:
    problems: list[str] = []
    module = parsed(source)
    for kernel in operations(module, lambda op: op.name != "func.func"):
        if kernel.name == "func.func" and "translation_info" in kernel.attributes:
            copies = [_shared(x) for x in operations(kernel) if x.name == "nvgpu.device_async_copy"]
            found = list(_divergent(kernel))
            _unpublished(children(kernel), set(), set().union(*copies), found)
            problems += [f"{kernel.attributes['sym_name'].value}: {x}" for x in dict.fromkeys(found)]
    return problems
