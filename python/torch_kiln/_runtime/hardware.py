"""Asks the CPU and the GPUs' drivers what they can do."""

import contextvars
import ctypes
import functools
import itertools
import os
import platform
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as iree

from ..errors import DeviceError

_INSTALL_VULKAN = (
    "install the Vulkan loader and your GPU's Vulkan 1.3 driver "
    "(on Debian: libvulkan1, and mesa-vulkan-drivers or nvidia-vulkan-icd)"
)
# The vendor of Mesa's software device.
LAVAPIPE = 0x10005
MANY_BUFFERS = "buffers16"
"""The feature of a Vulkan device that lets a shader use 16 storage buffers. Vulkan promises only 4."""


_driver_owners: dict[str, int] = {}
"""By backend, the process that first loaded its driver."""


@dataclass(frozen=True)
class Target:
    """What code was compiled for."""

    backend: str
    name: str
    features: tuple[str, ...] = ()
    """What a device must have to run it."""


@functools.cache
def cpu_features() -> frozenset[str]:
    """The architecture, and Linux's names for its extensions."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset([platform.machine(), *listed.partition(":")[2].split()])


@functools.cache
def _cores_among(cpus: frozenset[int]) -> list[int]:
    cores: dict[str, int] = {}
    for cpu in sorted(cpus):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
                cores.setdefault(siblings.read(), cpu)
        except OSError:
            cores[str(cpu)] = cpu
    # An IREE executor has at most 64 workers.
    return list(cores.values())[:64]


def allowed_cores() -> list[int]:
    """One logical CPU for each physical core in this process's affinity mask."""
    return _cores_among(frozenset(os.sched_getaffinity(0)))


@functools.cache
def cache_bytes() -> dict[int, int]:
    """The size of one core's data cache at each level that Linux reports."""
    caches = Path(f"/sys/devices/system/cpu/cpu{allowed_cores()[0]}/cache").glob("index*/size")
    return {
        int(size.with_name("level").read_text()): int(size.read_text().removesuffix("K\n")) << 10
        for size in caches
        if size.with_name("type").read_text() != "Instruction\n"
    }


FIXED_THREAD_COUNT = contextvars.ContextVar[int | None]("threads", default=None)


def thread_count() -> int:
    """One for each allowed core, but no more than torch uses if it is imported."""
    if fixed := FIXED_THREAD_COUNT.get():
        return fixed
    cores, torch = len(allowed_cores()), sys.modules.get("torch")
    return min(cores, torch.get_num_threads()) if torch else cores


@dataclass(frozen=True)
class CudaGpu:
    name: str
    capability: int
    """86 for sm_86."""


@functools.cache
def cuda_gpus() -> list[CudaGpu]:
    """In CUDA's order, which is also torch's and IREE's. Raises if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("there is no CUDA driver (libcuda.so.1); install NVIDIA's driver") from None
    _driver_owners.setdefault("cuda", os.getpid())
    count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise DeviceError(
            f"the CUDA driver finds no GPU (status {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or install NVIDIA's driver again"
        )
    gpus = []
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetName(name, len(name), device)
        # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
        driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
        gpus.append(CudaGpu(name.value.decode(errors="replace"), major.value * 10 + minor.value))
    return gpus


@dataclass(frozen=True)
class VulkanGpu:
    name: str
    features: frozenset[str]
    subgroup_size: int
    threads: int = 128
    """In one workgroup. This default and the next two are the least that Vulkan allows."""
    shared_bytes: int = 16384
    buffer_bytes: int = 1 << 27
    vendor: int = 0
    iree_id: int = 0


@dataclass(frozen=True)
class _Queried:
    """What IREE does not report of a device."""

    features: set[str]
    buffer_bytes: int
    shared_bytes: int
    threads: int
    keeping_nan: set[int]
    """The widths of the floats for which a shader can ask to keep NaN, infinity and the sign of zero."""
    keeping_subnormals: set[int]


def _query_device(loader: Any, handle: ctypes.c_void_p) -> tuple[str, _Queried]:
    flags = (ctypes.c_uint32 * 55)()
    loader.vkGetPhysicalDeviceFeatures(handle, flags)
    features = {kind for kind, at in {"float64": 39, "int64": 40, "int16": 41}.items() if flags[at]}
    # A VkPhysicalDeviceProperties2 that leads to a VkPhysicalDeviceFloatControlsProperties.
    controls = (ctypes.c_uint32 * 22)(1000197000)
    properties = ctypes.create_string_buffer(struct.pack("IP", 1000059001, ctypes.addressof(controls)), 1024)
    loader.vkGetPhysicalDeviceProperties2(handle, properties)
    # deviceName, maxStorageBufferRange, maxPerStageDescriptorStorageBuffers, maxComputeSharedMemorySize
    # and maxComputeWorkGroupInvocations.
    limits = struct.unpack_from("=36x256s48xI44xI136xI12xI", properties)
    name, buffer_bytes, buffers, shared_bytes, threads = limits
    features |= {MANY_BUFFERS} if buffers >= 16 else set()
    nan, subnormals = (set(itertools.compress((16, 32, 64), controls[at : at + 3])) for at in (6, 9))
    found = _Queried(features, buffer_bytes, shared_bytes, threads, nan, subnormals)
    return name.partition(b"\0")[0].decode(errors="replace"), found


def _query_devices() -> dict[str, _Queried]:
    """By name."""
    loader, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
    # A VkInstanceCreateInfo with only its sType, and a VkApplicationInfo that asks for Vulkan 1.3.
    application = ctypes.create_string_buffer(struct.pack("=44xI", 1 << 22 | 3 << 12))
    request = struct.pack("I20xP32x", 1, ctypes.addressof(application))
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return {}
    handles, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32(64)
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    found = dict(_query_device(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value])
    loader.vkDestroyInstance(instance, None)
    return found


def _vulkan_gpu(identifier: int, facts: dict[str, str], queried: _Queried) -> VulkanGpu:
    reported = {
        **{"shaderFloat16": "float16", "shaderInt8": "int8", "cooperativeMatrix": "cooperative_matrix"},
        **{"storageBuffer8BitAccess": "storage8", "storageBuffer16BitAccess": "storage16"},
    }
    features = queried.features | {x for name, x in reported.items() if f"{name}=yes" in facts["features"]}
    features -= {f"float{width}" for width in (16, 64) if width not in queried.keeping_nan}
    if queried.keeping_subnormals >= {32, *(width for width in (16, 64) if f"float{width}" in features)}:
        features.add("subnormals")
    subgroup = dict(entry.split("=") for entry in facts["subgroup"].split())
    # VK_SUBGROUP_FEATURE_ARITHMETIC_BIT and _SHUFFLE_BIT.
    if int(subgroup["operations"], 16) & 0x14 == 0x14:
        features.add(f"subgroup{subgroup['size']}")
    size, vendor = int(subgroup["size"]), int(facts["vendor_id"], 16)
    # lavapipe reports 128 MiB, but reads its buffers as plain memory.
    limits = queried.threads, queried.shared_bytes, 1 << 32 if vendor == LAVAPIPE else queried.buffer_bytes
    return VulkanGpu(facts["name"], frozenset(features), size, *limits, vendor, identifier)


@functools.cache
def vulkan_gpus() -> list[VulkanGpu]:
    """Discrete GPUs first, and software ones last. Raises if there is none."""
    _driver_owners.setdefault("vulkan", os.getpid())
    try:
        driver = iree.get_driver("vulkan")
        identifiers = [info["device_id"] for info in driver.query_available_devices()]
        reports = {identifier: driver.dump_device_info(identifier) for identifier in identifiers}
        queried = _query_devices()
    except (OSError, RuntimeError, ValueError) as error:
        raise DeviceError(f"Vulkan is not available; {_INSTALL_VULKAN}. IREE says: {error}") from None
    ranked = []
    for identifier, report in reports.items():
        facts = dict(line.split(": ", 1) for line in report.splitlines() if ": " in line)
        more = queried.get(facts["name"])
        if more and 32 in more.keeping_nan and facts["feature_tier[vulkan-1.3]"] == "supported":
            rank = ("discrete" not in facts["type"], "cpu" in facts["type"], identifier)
            ranked.append((rank, _vulkan_gpu(identifier, facts, more)))
    if not ranked:
        raise DeviceError(f"there is no Vulkan 1.3 device that keeps NaN and infinity; {_INSTALL_VULKAN}")
    return [gpu for _, gpu in sorted(ranked)]


def require_support(target: Target, ordinal: int = 0) -> None:
    """Raises unless the device can run code for `target`."""
    if _driver_owners.get(target.backend, os.getpid()) != os.getpid():
        raise DeviceError(
            f"the {target.backend} driver cannot be used in a forked process once its parent has used it; "
            "start workers with 'spawn', and load or compile the model in them"
        )
    if target.backend == "cuda":
        gpu = cuda_gpus()[ordinal]
        if gpu.capability < int(target.name.removeprefix("sm_")):
            raise DeviceError(
                f"the model was compiled for {target.name}, but the {gpu.name} is sm_{gpu.capability}; "
                "compile it with that target"
            )
        return
    name, features = "CPU", cpu_features()
    if target.backend == "vulkan":
        name, features = vulkan_gpus()[0].name, vulkan_gpus()[0].features
    if missing := [feature for feature in target.features if feature not in features]:
        raise DeviceError(
            f"the model was compiled for {target.name}, and needs {', '.join(missing)}, which this "
            f"machine's {name} lacks; compile it here, or for a target that this machine has"
        )
