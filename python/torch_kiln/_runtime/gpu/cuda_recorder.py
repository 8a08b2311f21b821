"""Notes what IREE asks of CUDA during a call.

IREE cannot replay a CUDA graph on new buffers, and waits for its stream in a way that capturing forbids.
But it reaches CUDA through a table of function pointers, in which a recorder stands in for some of them.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

from ...errors import ExecutionError
from .cuda_driver import SIGNATURES, call, function

_REPLAYED = ("cuLaunchKernel", "cuMemcpyAsync", "cuMemsetD8Async", "cuMemsetD16Async", "cuMemsetD32Async")
# These would leave a recording with an address that does not last, or with work missing.
_NOT_REPLAYED = (
    *("cuMemAlloc", "cuMemAllocFromPoolAsync", "cuMemAllocManaged", "cuMemHostAlloc", "cuMemHostRegister"),
    *("cuMemcpyHtoDAsync", "cuGraphLaunch"),
)
_IREES_CUDA_VERSION, _MOST_DRIVER_WORDS = 11030, 88
_INVALID_VALUE = 1


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[int]
    """Without the stream. For a launch, those of the kernel."""
    addresses: list[int]
    """The positions of those that point to memory."""
    launch: tuple[int, ...] = ()
    """The kernel, its grid and block, and its bytes of shared memory."""


@dataclass
class Recording:
    commands: list[Command] = field(default_factory=list)
    is_complete: bool = True


def _argument_sizes(kernel: int) -> Iterator[int]:
    offset, size = c_size_t(), c_size_t()
    for number in itertools.count():
        if status := function("cuFuncGetParamInfo")(kernel, number, ctypes.byref(offset), ctypes.byref(size)):
            if status != _INVALID_VALUE:
                raise ExecutionError(f"CUDA does not tell a kernel's parameters (status {status})")
            return
        yield size.value


def _command(name: str, given: tuple[Any, ...]) -> Command:
    if name in _NOT_REPLAYED:
        raise ExecutionError(f"{name} cannot be replayed")
    if name != "cuLaunchKernel":
        return Command(name, list(given[:3]), [0, 1] if name == "cuMemcpyAsync" else [0])
    # IREE passes numbers in 32 bits.
    sizes = list(_argument_sizes(given[0]))
    values = [int.from_bytes(ctypes.string_at(given[9][n], size), "little") for n, size in enumerate(sizes)]
    return Command(name, values, [n for n, size in enumerate(sizes) if size == 8], given[:8])


def _address_of(name: str) -> int:
    address = c_size_t()
    call("cuGetProcAddress", name.encode(), ctypes.byref(address), _IREES_CUDA_VERSION, 0)
    return address.value


def _native_words(driver: Any) -> Any:
    """Of the iree_hal_cuda_driver_t. nanobind stores where its object lies after Python's header."""
    wrapper = id(driver) + ctypes.c_int32.from_address(id(driver) + object.__basicsize__).value
    return (c_size_t * _MOST_DRIVER_WORDS).from_address(c_size_t.from_address(wrapper).value)


class Recorder:
    @classmethod
    def of(cls, driver: Any) -> "Recorder | None":
        """None for a CUDA before 12.4, which cannot tell a kernel's parameters."""
        try:
            function("cuFuncGetParamInfo")
        except AttributeError:
            return None
        names, table = {_address_of(x): x for x in (*_NOT_REPLAYED, *_REPLAYED)}, _native_words(driver)
        return cls(table, names) if names.keys() <= set(table) else None

    def __init__(self, table: Any, names: dict[int, str]) -> None:
        self._table, self._recording = table, Recording()
        self._originals = {slot: address for slot, address in enumerate(table) if address in names}
        self._stand_ins = {slot: self._stand_in(names[x], x) for slot, x in self._originals.items()}

    def _stand_in(self, name: str, address: int) -> Any:
        # The others have at most four parameters, which pass in registers whatever their types.
        kind = ctypes.CFUNCTYPE(c_int, *(SIGNATURES[name] if name in _REPLAYED else [c_void_p] * 4))
        return kind(functools.partial(self._note, name, kind(address)))

    def _note(self, name: str, original: Any, *given: Any) -> int:
        # IREE would never see an exception, and must get its work done in any case.
        try:
            self._recording.commands.append(_command(name, given))
        except ExecutionError:
            self._recording.is_complete = False
        return original(*given)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Recording]:
        """No other thread may give the GPU work meanwhile."""
        self._recording = Recording()
        try:
            for slot, stand_in in self._stand_ins.items():
                self._table[slot] = ctypes.cast(stand_in, c_void_p).value
            yield self._recording
        finally:
            for slot, address in self._originals.items():
                self._table[slot] = address
