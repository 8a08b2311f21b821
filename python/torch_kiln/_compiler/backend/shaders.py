"""What IREE's SPIR-V lacks, added to its MLIR before it is serialised."""

import itertools
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from ..._support.generic_ir import children, operations, parsed, printed

_FLOAT_WIDTHS = {"Float16": 16, "Shader": 32, "Float64": 64}
_ARITHMETIC = {f"spirv.F{name}" for name in ("Add", "Sub", "Mul", "Div", "Negate")}
# Each with its attribute for the kind of access. The pointer is the first operand.
_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}


def _enum(kind: str, value: str) -> Any:
    return ir.Attribute.parse(f"#spirv.{kind}<{value}>")


def _compute_as_written(function: Any) -> None:
    """Despite float controls, Mesa takes x - x for 0. A contraction's sums may still fuse."""
    name, ops = function.attributes["sym_name"].value, operations(function)
    may_fuse = name.startswith("contract_")
    constants = {op.result for op in ops if op.name == "spirv.Constant"} if may_fuse else set()
    for op in ops:
        if op.name in _ARITHMETIC and not (may_fuse and constants.isdisjoint(op.operands)):
            op.attributes["no_contraction"] = ir.UnitAttr.get()


def _let_indices_wrap(function: Any) -> None:
    """IREE promises that an index never wraps as an unsigned number, although i + -1 always does."""
    for op in operations(function):
        if "no_unsigned_wrap" in op.attributes:
            del op.attributes["no_unsigned_wrap"]


def _use_vulkan_memory_model(shader: Any) -> None:
    """In that model, a barrier orders only the accesses that say they are shared."""
    shader.attributes["memory_model"] = _enum("memory_model", "Vulkan")
    plain = _enum("memory_semantics", "AcquireRelease|WorkgroupMemory")
    ordering = _enum("memory_semantics", "AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible")
    for op in operations(shader):
        if op.name in _ACCESSES and str(op.operands[0].type).endswith("Workgroup>"):
            op.attributes[_ACCESSES[op.name]] = _enum("memory_access", "NonPrivatePointer")
        elif op.name == "spirv.ControlBarrier" and op.attributes["memory_semantics"] == plain:
            op.attributes["memory_semantics"] = ordering


def _multiply_with_signs(shader: Any) -> None:
    """A cooperative matrix of integers is unsigned, whatever its type, unless the instruction says so."""
    signs = _enum("cooperative_matrix_operands_khr", "ASigned|BSigned|CSigned|ResultSigned")
    for op in operations(shader):
        if op.name == "spirv.KHR.CooperativeMatrixMulAdd" and "xi32" in str(op.result.type):
            op.attributes["matrix_operands"] = signs


def _amend(shader: Any, float_modes: Sequence[str]) -> None:
    # The bindings have no accessors for #spirv.vce<version, [capabilities], [extensions]>.
    listed, _, extensions = str(shader.attributes["vce_triple"]).partition("[")[2].partition("]")
    capabilities = listed.split(", ")
    widths = [width for capability, width in _FLOAT_WIDTHS.items() if capability in capabilities]
    for op in children(shader):
        if op.name == "spirv.func":
            _compute_as_written(op)
            _let_indices_wrap(op)
        elif op.name == "spirv.EntryPoint":
            for mode, width in itertools.product(float_modes, widths):
                asked = {"fn": op.attributes["fn"], "execution_mode": _enum("execution_mode", mode)}
                asked["values"] = ir.Attribute.parse(f"[{width} : i32]")
                ir.Operation.create("spirv.ExecutionMode", attributes=asked, ip=ir.InsertionPoint(op.block))
    capabilities += float_modes
    if "CooperativeMatrixKHR" in capabilities:
        capabilities.append("VulkanMemoryModel")
        _use_vulkan_memory_model(shader)
        _multiply_with_signs(shader)
    # IREE writes for the target's version, but declares the least that the ops alone need.
    needs = f"#spirv.vce<v1.6, [{', '.join(capabilities)}]{extensions}"
    shader.attributes["vce_triple"] = ir.Attribute.parse(needs)


def with_amended_shaders(text: str, float_modes: Sequence[str]) -> str:
    """Each of `float_modes` is an execution mode that takes a width, and the capability for it."""
    module = parsed(text, with_dialects=True)
    with module.context, ir.Location.unknown():
        for op in operations(module, lambda op: op.name not in ("spirv.module", "util.func")):
            if op.name == "spirv.module":
                _amend(op, float_modes)
    return printed(module)
