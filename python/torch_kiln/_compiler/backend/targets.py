"""What a backend and a target's name mean for kiln-opt and for IREE."""

import dataclasses
import json
import re
import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._runtime import hardware
from ..._runtime.hardware import LAVAPIPE, MANY_BUFFERS, Target, VulkanGpu
from ...errors import ArgumentError, DeviceError

BACKENDS = ("cpu", "cuda", "vulkan", "reference")


@dataclass(frozen=True)
class Description:
    """What kiln-opt knows of the device. Target.td explains the fields, and has the default for None."""

    device: str
    features: tuple[str, ...] = ()
    max_buffers: int | None = None
    vector_bits: int | None = None
    vector_registers: int | None = None
    l1_bytes: int | None = None
    l2_bytes: int | None = None
    threads: int | None = None
    subgroup_size: int | None = None
    shared_memory_bytes: int | None = None
    max_workgroup_threads: int | None = None
    multiprocessors: int | None = None
    forced_tile: int | None = None
    forced_parts: int | None = None

    @property
    def attaching_pass(self) -> str:
        fields = dataclasses.asdict(self) | {"features": json.dumps(self.features)}
        listed = ", ".join(f"{name} = {value}" for name, value in fields.items() if value is not None)
        return f"kiln-attach-target{{fields='{listed}'}}"


@dataclass(frozen=True)
class Toolchain:
    target: Target
    """What a saved file states, and a device must have to run it."""
    description: Description
    flags: tuple[str, ...] = ()
    """For IREE's compiler."""
    float_modes: tuple[str, ...] = ()
    """The float controls that Vulkan's shaders ask for."""

    def pipeline(self, from_tosa: bool = False) -> str:
        """From the torch dialect, or from TOSA, to IREE's input."""
        kind = "cpu" if self.description.device == "cpu" else "gpu"
        return f"{self.description.attaching_pass},kiln-{kind}-pipeline{{tosa={int(from_tosa)}}}"


@dataclass(frozen=True)
class _Cpu:
    features: tuple[str, ...]
    """The architecture first."""
    vector_bits: int
    vector_registers: int


_V2 = ("x86_64", "cx16", "lahf_lm", "popcnt", "pni", "ssse3", "sse4_1", "sse4_2")
_V3 = (*_V2, "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# From the most capable.
CPUS = {
    "x86-64-v4": _Cpu(_V4, 512, 32),
    "x86-64-v3": _Cpu(_V3, 256, 16),
    "x86-64-v2": _Cpu(_V2, 128, 16),
    "aarch64": _Cpu(("aarch64", "asimd"), 128, 32),
}
# The instructions for narrow numbers, by Linux's name and LLVM's.
_EXTENSIONS = {
    **{"avx_vnni": "avxvnni", "avx512_vnni": "avx512vnni", "avx512_bf16": "avx512bf16"},
    **{"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"},
}
# Each is one of CPUS with extensions, and is named for the first CPU that had them.
EXTENDED_CPUS = {
    "alderlake": ("x86-64-v3", "avx_vnni"),
    "cascadelake": ("x86-64-v4", "avx512_vnni"),
    "cooperlake": ("x86-64-v4", "avx512_vnni", "avx512_bf16"),
    "neoverse-n1": ("aarch64", "asimddp"),
    "neoverse-v1": ("aarch64", "asimddp", "i8mm", "bf16"),
}
# Work is cut finely enough for this many cores where the machine is not known.
_ASSUMED_CORES = 8
# IREE allows 32, and takes some of them for itself.
_CPU_BUFFERS = 26


def _cpu(name: str | None) -> Toolchain:
    threads = _ASSUMED_CORES if name else len(hardware.allowed_cores())
    caches = {} if name else hardware.cache_bytes()
    if name is None:
        own = hardware.cpu_features()
        name = level = next((n for n, cpu in CPUS.items() if own >= set(cpu.features)), "")
        if not level:
            raise DeviceError(f"this CPU is none of {', '.join(CPUS)}")
        extensions = [feature for feature in _EXTENSIONS if feature in own]
    else:
        level, *extensions = EXTENDED_CPUS.get(name, (name,))
    if level not in CPUS:
        raise ArgumentError(f"unknown CPU target {name!r}; use one of {', '.join([*CPUS, *EXTENDED_CPUS])}")
    cpu = CPUS[level]
    features = (*cpu.features, *extensions)
    description = Description(
        "cpu",
        features,
        _CPU_BUFFERS,
        cpu.vector_bits,
        cpu.vector_registers,
        caches.get(1),
        caches.get(2),
        threads,
    )
    return Toolchain(
        Target("cpu", name, features),
        description,
        (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={cpu.features[0]}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={'generic' if level == 'aarch64' else level}",
            "--iree-llvmcpu-loop-vectorization",
            "--iree-llvmcpu-loop-interleaving",
            "--iree-llvmcpu-debug-symbols=false",
            "--iree-llvmcpu-link-ukernel-bitcode=false",
            # Otherwise IREE copies all weights into one buffer when it loads them.
            "--iree-stream-resource-memory-model=unified",
        ),
    )


# PTX runs on every later GPU. IREE also knows sm_70 to sm_75, but gives them instructions that they lack.
_CUDA_TARGETS = (60, 61, 80, 86, 87, 89, 120, 121)
_CUDA_NAMES = {
    "pascal": 60,
    "volta": 70,
    "turing": 75,
    "ampere": 80,
    "ada": 89,
    "hopper": 90,
    "blackwell": 100,
}
_DEFAULT_CUDA = 80
# The shared memory that every GPU gives a kernel, and every one from sm_80 on.
_CUDA_SHARED_BYTES, _LATER_SHARED_BYTES = 48 << 10, 99 << 10
# Tiles are made small enough to fill a large GPU.
_ASSUMED_MULTIPROCESSORS = 132


def _cuda_capability(name: str | None) -> int:
    if name is None:
        try:
            return min(gpu.capability for gpu in hardware.cuda_gpus())
        except DeviceError:
            return _DEFAULT_CUDA
    if found := re.fullmatch(r"sm_([0-9]{2,3})[af]?", name):
        return int(found[1])
    if name not in _CUDA_NAMES:
        raise ArgumentError(f"unknown CUDA target {name!r}; use one like sm_86, or {', '.join(_CUDA_NAMES)}")
    return _CUDA_NAMES[name]


def _cuda(name: str | None) -> Toolchain:
    capability = _cuda_capability(name)
    if capability < _CUDA_TARGETS[0]:
        raise ArgumentError(f"sm_{capability} is too old; the oldest CUDA target is sm_{_CUDA_TARGETS[0]}")
    nearest = f"sm_{max(known for known in _CUDA_TARGETS if known <= capability)}"
    shared = _LATER_SHARED_BYTES if capability >= 80 else _CUDA_SHARED_BYTES
    flags = (
        "--iree-hal-target-device=cuda",
        f"--iree-cuda-target={nearest}",
        f"--iree-llvmgpu-shared-memory-limit={shared}",
    )
    features = (*_DTYPE_FEATURES, "shuffle", *["mma_sync", "async_copy"] * (capability >= 80))
    # Atomic additions round in whatever order the threads arrive.
    features += ("float_atomics",) * (not torch.are_deterministic_algorithms_enabled())
    description = Description(
        "cuda",
        features,
        subgroup_size=32,
        shared_memory_bytes=shared,
        max_workgroup_threads=1024,
        multiprocessors=_ASSUMED_MULTIPROCESSORS,
    )
    return Toolchain(Target("cuda", nearest), description, flags)


_NVIDIA, _AMD, _ARM, _QUALCOMM = 0x10DE, 0x1002, 0x13B5, 0x5143
_NARROW = {"float16", "int16", "int8", "storage16", "storage8"}
# The features that a Vulkan device needs for each dtype. CUDA has all these dtypes.
_DTYPE_FEATURES = {
    **{"float64": {"float64"}, "float16": {"float16", "storage16"}, "bfloat16": {"int16", "storage16"}},
    **{"int64": {"int64"}, "int16": {"int16", "storage16"}, "int8": {"int8", "storage8"}},
}
# The SPIR-V capabilities that need each feature.
_CAPABILITIES = {
    **{"float16": {9}, "float64": {10}, "int64": {11}, "int16": {22}, "int8": {39}},
    **{
        "storage16": {4433},
        "storage8": {4448},
        "subnormals": {4464},
        "cooperative_matrix": {6022},
        "subgroup": {*range(61, 69), 6022},
    },
}
_DESKTOP = {*_NARROW, "float64", "int64"}


def _preset(name: str, vendor: int, features: set[str], size: int, threads: int, shared: int) -> VulkanGpu:
    return VulkanGpu(name, frozenset({*features, f"subgroup{size}"}), size, threads, shared, vendor=vendor)


VULKAN_GPUS = {
    gpu.name: gpu
    for gpu in [
        VulkanGpu("baseline", frozenset(), 64),
        _preset("ampere", _NVIDIA, {*_DESKTOP, "cooperative_matrix"}, 32, 1024, 49152),
        _preset("rdna2", _AMD, _DESKTOP, 64, 1024, 32768),
        _preset("rdna3", _AMD, {*_DESKTOP, "cooperative_matrix"}, 64, 1024, 32768),
        _preset("valhall", _ARM, _NARROW, 16, 512, 32768),
        _preset("adreno", _QUALCOMM, _NARROW - {"storage8"}, 64, 1024, 32768),
    ]
}


class _Vendor(NamedTuple):
    architecture: str = "generic"
    """The one whose tile sizes IREE takes."""
    matrix: str = ""
    """IREE's name for the vendor's cooperative matrices."""
    matrix_features: tuple[str, ...] = ()
    """Their shapes, as Target.td names them."""


_VENDORS = {
    _NVIDIA: _Vendor("sm_80", "NV_WMMA_F32_16x16x16_F16", ("cooperative_matrix", "cooperative_bytes32")),
    _AMD: _Vendor("rdna3", "WMMAR3_F32_16x16x16_F16", ("cooperative_matrix", "cooperative_bytes16")),
    _ARM: _Vendor("valhall4"),
    _QUALCOMM: _Vendor("adreno"),
    LAVAPIPE: _Vendor("generic", "NV_WMMA_F32_16x16x16_F16", ("cooperative_matrix8", "cooperative_bytes8")),
}


def _vulkan_attribute(gpu: VulkanGpu) -> str:
    def bits(names: dict[str, str]) -> str:
        return "".join(f"|{bit}" for feature, bit in names.items() if feature in gpu.features)

    compute = bits({"float64": "fp64", "float16": "fp16", "int64": "int64", "int16": "int16", "int8": "int8"})
    storage = bits({"storage16": "b16", "storage8": "b8"})
    subgroup = "shuffle|arithmetic" if f"subgroup{gpu.subgroup_size}" in gpu.features else "none"
    architecture, matrix, _ = _VENDORS.get(gpu.vendor, _Vendor())
    mma = f"mma = [<{matrix}>], " if "cooperative_matrix" in gpu.features else ""
    return (
        '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
        f'{{iree_codegen.target_info = #iree_gpu.target<arch = "{architecture}", '
        f'features = "spirv:v1.6,cap:Shader", wgp = <compute = fp32|int32{compute}, '
        f"storage = b64|b32{storage}, subgroup = {subgroup}, {mma}"
        f"subgroup_size_choices = [{gpu.subgroup_size}], "
        f"max_workgroup_sizes = [{gpu.threads}, {gpu.threads}, 64], "
        f"max_thread_count_per_workgroup = {gpu.threads}, max_workgroup_memory_bytes = {gpu.shared_bytes}, "
        "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
    )


def _vulkan_gpu(name: str | None) -> VulkanGpu:
    if name is None:
        try:
            return hardware.vulkan_gpus()[0]
        except DeviceError:
            name = "baseline"
    if name not in VULKAN_GPUS:
        raise ArgumentError(f"unknown Vulkan target {name!r}; use one of {', '.join(VULKAN_GPUS)}")
    return VULKAN_GPUS[name]


def _vulkan(name: str | None) -> Toolchain:
    gpu = _vulkan_gpu(name)
    vendor = _VENDORS.get(gpu.vendor, _Vendor())
    if not vendor.matrix:
        gpu = dataclasses.replace(gpu, features=gpu.features - {"cooperative_matrix"})
    needs = _DTYPE_FEATURES | {
        "shuffle": {f"subgroup{gpu.subgroup_size}"},
        **{feature: {"cooperative_matrix"} for feature in vendor.matrix_features},
    }
    is_desktop = gpu.vendor in (_NVIDIA, _AMD)
    description = Description(
        "vulkan",
        (*(feature for feature, needed in needs.items() if needed <= gpu.features), *["fma"] * is_desktop),
        subgroup_size=gpu.subgroup_size,
        shared_memory_bytes=gpu.shared_bytes,
        max_workgroup_threads=gpu.threads,
        multiprocessors=_ASSUMED_MULTIPROCESSORS if is_desktop else None,
    )
    return Toolchain(
        Target("vulkan", gpu.name, tuple(sorted({*gpu.features, MANY_BUFFERS}))),
        description,
        (
            f"--iree-hal-target-device={_vulkan_attribute(gpu)}",
            # Each tensor is then bound by itself, since a shader of ours cannot start within a binding.
            "--iree-scheduling-optimize-bindings=false",
            # The most that a device may ask for.
            "--iree-stream-resource-min-offset-alignment=256",
        ),
        ("SignedZeroInfNanPreserve", *["DenormPreserve"] * ("subnormals" in gpu.features)),
    )


def _extensions_in(source: str) -> list[str]:
    """kiln-select-instructions marks each use of one."""
    return [feature for feature in _EXTENSIONS if f'kiln.feature = "{feature}"' in source]


def extension_flags(source: str) -> list[str]:
    """LLVM gets only the extensions that the kernels ask for, so that the code needs no others."""
    listed = ",".join(f"+{_EXTENSIONS[feature]}" for feature in _extensions_in(source))
    return [f"--iree-llvmcpu-target-cpu-features={listed}"] if listed else []


def target_needed(target: Target, source: str, binary: bytes) -> Target:
    """With only the extensions of a CPU that `source` uses, or the features that Vulkan's shaders declare."""
    if target.backend == "cpu":
        unused = _EXTENSIONS.keys() - _extensions_in(source)
        return dataclasses.replace(target, features=tuple(x for x in target.features if x not in unused))
    if target.backend != "vulkan":
        return target
    # A shader starts with a header of five words, and then its OpCapability instructions.
    heads = re.findall(rb"\x03\x02\x23\x07.{16}((?:\x11\0\x02\0.{4})+)", binary, re.DOTALL)
    declared = {number for head in heads for _, number in struct.iter_unpack("<II", head)}
    # An OpDecorate with a Binding from 4 on.
    has_many = re.search(rb"\x47\0\x04\0.{4}\x21\0\0\0[\x04-\xff]", binary, re.DOTALL)
    needed = [
        feature
        for feature in target.features
        if (
            has_many
            if feature == MANY_BUFFERS
            else declared & _CAPABILITIES[re.sub(r"(?<=subgroup)\d+", "", feature)]
        )
    ]
    return dataclasses.replace(target, features=tuple(needed))


def toolchain_for(backend: str, target: str | None = None) -> Toolchain:
    """Without a target's name, it is for this machine."""
    backend, name = str(backend).lower(), None if target is None else str(target).lower()
    if backend not in BACKENDS:
        raise ArgumentError(f"unknown backend {backend!r}; use one of {', '.join(BACKENDS)}")
    if backend != "reference":
        return {"cpu": _cpu, "cuda": _cuda, "vulkan": _vulkan}[backend](name)
    if name is not None:
        raise ArgumentError("the reference backend runs on this machine, and takes no target")
    return Toolchain(Target("reference", "host"), Description("cpu"))
