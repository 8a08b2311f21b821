"""The functions of CUDA's driver that the runtime calls itself."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from ...errors import ExecutionError


class KernelParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),  # The grid, the block, and the bytes of shared memory.
        ("arguments", POINTER(c_void_p)),
        ("extra", c_void_p),
    )


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuFuncGetParamInfo": (c_void_p, c_size_t, c_void_p, c_void_p),
    "cuGetErrorString": (c_int, c_void_p),
    "cuGetProcAddress": (c_char_p, c_void_p, c_int, c_uint64),
    "cuGraphAddKernelNode": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "cuGraphCreate": (c_void_p, c_uint),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphExecKernelNodeSetParams": (c_void_p, c_void_p, c_void_p),
    "cuGraphInstantiateWithFlags": (c_void_p, c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_uint8, c_size_t, c_void_p),
    "cuMemsetD16Async": (c_uint64, c_uint16, c_size_t, c_void_p),
    "cuMemsetD32Async": (c_uint64, c_uint, c_size_t, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
}


@functools.cache
def function(name: str) -> Any:
    """It returns its status. Raises AttributeError if the driver is too old to have it."""
    return ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])((name, ctypes.CDLL("libcuda.so.1")))


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        text = c_char_p(b"unknown")
        function("cuGetErrorString")(status, ctypes.byref(text))
        raise ExecutionError(f"CUDA failed in {name}: {(text.value or b'').decode()} (status {status})")


def created(name: str, *arguments: Any) -> int:
    """The handle that a function writes to its first parameter."""
    handle = c_size_t()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value
