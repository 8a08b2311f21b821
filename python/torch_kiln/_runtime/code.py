"""An IREE module with its weights, run under the calling convention of kiln-runtime-interface."""

import contextlib
import contextvars
import copy
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree
import numpy as np

from .._support.forks import new_lock
from ..errors import ArgumentError, DeviceError, ExecutionError, KilnError, failed_check
from . import arrays
from .arrays import DTYPE_OF_ELEMENT, Array
from .devices import Device, instance, open_device
from .hardware import Target, require_support, thread_count, vulkan_gpus
from .resident import Resident
from .subnormals import caller_flushes, flushing
from .workspace import Workspace, argument_list

PARAMETER_SCOPE = "model"


@dataclass(frozen=True)
class Convention:
    """The manifest that kiln-runtime-interface wrote. Numbers count the program's inputs or outputs."""

    inputs: list[int]
    """Those that it takes as arguments."""
    parameters: list[int]
    """Those that it reads as named parameters."""
    input_elements: list[str]
    outputs: list[int]
    """Those that it writes: all that were asked for, but the empty ones."""
    output_types: list[tuple[str, list[int]]]
    checks: list[str]
    """The message for each value of the status word, from 1."""
    is_serial: bool = False
    """Whether no kernel has work for a second thread."""
    overwriting: Sequence[int] = ()
    """The outputs that take no buffer, since they start as the input that they replace."""
    bundles: Sequence[tuple[int, int, list[tuple[int, int]]]] = ()
    """The parameters that hold several weights: a number, a length, and each weight's number and start."""


Call = tuple["Code", list[Array], list[Array | None]]
_observed = contextvars.ContextVar[list[Call] | None]("calls", default=None)


@contextlib.contextmanager
def observed_calls() -> Iterator[list[Call]]:
    """The code that runs meanwhile, with its inputs and outputs."""
    calls: list[Call] = []
    token = _observed.set(calls)
    try:
        yield calls
    finally:
        _observed.reset(token)


def parameter_name(number: int) -> str:
    return f"weight{number}"


def _itemsize(element: str) -> int:
    return arrays.numpy_dtype(DTYPE_OF_ELEMENT[element]).itemsize


def _differs(array: Array, element: str) -> bool:
    return element in ("f32", "i32") and array.itemsize != 4


def _stored_dtype(array: Array, element: str) -> str:
    return DTYPE_OF_ELEMENT[element] if _differs(array, element) else arrays.dtype_name(array)


def converted(array: Array, element: str) -> Array:
    """The array with MLIR's element type `element`, which may have 32 bits for its 64, or for a bool."""
    if not _differs(array, element):
        return array
    result = arrays.copied(array, DTYPE_OF_ELEMENT[element], arrays.place_of(array))
    if element == "i32" and (result != array).any():
        raise ArgumentError(
            "an int64 tensor holds values that do not fit int32, in which this TOSA computes; "
            "use a target with the int64 extension"
        )
    return result


def _view(device: Device, array: Array | Resident, element: str) -> Any:
    if not isinstance(array, Resident):
        return device.view(converted(array, element))
    view = array.view_on(device, _stored_dtype(array.parts, element))
    return _view(device, array.on_host(), element) if view is None else view


def _land(result: Any, target: Array) -> None:
    """The result is the target's memory already, unless we or IREE had to copy that."""
    written = result.map().asarray([target.nbytes], np.dtype(np.uint8))
    is_numpy = isinstance(target, np.ndarray)
    if written.ctypes.data != (target.ctypes.data if is_numpy else target.data_ptr()):
        arrays.assign(
            target, written.view(arrays.numpy_dtype(arrays.dtype_name(target))).reshape(target.shape)
        )
    elif not is_numpy:
        arrays.note_change(target)


@dataclass(frozen=True)
class _Session:
    device: Device
    context: Any
    function: Any
    lock: threading.Lock
    """A context runs one call at a time."""
    workspace: Workspace | None

    def __post_init__(self) -> None:
        self.device.adopt(self)


@dataclass
class Views:
    """What IREE sees of a call's inputs and its status word, for more calls on the same arrays."""

    device: Device | None = None
    inputs: Sequence[Any] = ()
    status: Array = None
    status_buffer: Any = None


class Code:
    def __init__(self, target: Target, binary: Any, source: Any = b"", entry: str = "forward") -> None:
        """`binary` is a .vmfb, and `source` the compressed IR that it was compiled from."""
        self.target, self.binary, self.source = target, binary, source
        self.located_source = source
        """With the lines of the user's code, unless this was loaded from a file."""
        self.parameters: dict[int, np.ndarray] = {}
        """Dense arrays, which must be here before the first call."""
        try:
            self._module = iree.VmModule.copy_buffer(instance(), binary)
        except (RuntimeError, ValueError) as error:
            raise KilnError(f"this version of IREE's runtime cannot load the code: {error}") from None
        self.entry, self._size_entry = entry, f"{entry}_transients_size"
        self.takes_workspace = self._module.lookup_function(self._size_entry) is not None
        manifest = self._module.lookup_function(entry).reflection["kiln.manifest"]
        self.convention = Convention(**json.loads(manifest))
        # Prepared weights also serve later calls, in either mode.
        self._may_flush = target.backend == "cpu" and entry == "forward"
        known = self.convention
        self._input_sizes = [(n, _itemsize(known.input_elements[n])) for n in known.inputs]
        self._output_sizes = [(n, _itemsize(known.output_types[n][0])) for n in known.outputs]
        self.overwriting = frozenset(known.overwriting)
        self._buffered = [n for n in known.outputs if n not in self.overwriting]
        self._sessions: dict[tuple[int, int, int, bool], _Session] = {}
        """By process, ordinal, number of threads, and whether subnormals are flushed."""
        self._opening = new_lock()

    def unused_copy(self) -> "Code":
        """The same code, for other parameters."""
        other = copy.copy(self)
        other.parameters, other._sessions = {}, {}
        return other

    def take_parameters(self, weights: Mapping[int, Array]) -> None:
        elements = self.convention.input_elements
        for number in self.convention.parameters:
            self.parameters[number] = arrays.as_numpy(converted(weights[number], elements[number]))

    def parameter_index(self, as_bytes: Callable[[np.ndarray], np.ndarray] = arrays.as_bytes) -> Any:
        index = iree.ParameterIndex()
        for number, array in self.parameters.items():
            index.add_buffer(parameter_name(number), as_bytes(array))
        return index

    def _open(self, ordinal: int, threads: int, flushes: bool) -> _Session:
        """Gives the weights to the device. The CPU reads them where they are."""
        with self._opening:
            if (key := (os.getpid(), ordinal, threads, flushes)) in self._sessions:
                return self._sessions[key]
            require_support(self.target, ordinal)
            device = open_device(self.target.backend, ordinal, threads)
            weights = self.parameter_index(device.bytes_to_load).create_provider(PARAMETER_SCOPE)
            module = self._module
            # CUDA pins the module's constants too, which it can do only once.
            if flushes or self.target.backend == "cuda":
                module = iree.VmModule.copy_buffer(
                    instance(), flushing(self.binary) if flushes else self.binary
                )
            modules = [iree.create_io_parameters_module(instance(), weights)]
            modules += [iree.create_hal_module(instance(), device.hal), module]
            try:
                with device.in_use():
                    context = iree.VmContext(instance(), modules)
            except (RuntimeError, ValueError, IndexError) as error:
                raise DeviceError(
                    f"the {self.target.backend} device cannot load the model: {error}"
                ) from None
            if set_limit := self._module.lookup_function("set_buffer_limit"):
                limit = iree.VmVariantList(1)
                limit.push_int(vulkan_gpus()[0].buffer_bytes)
                context.invoke(set_limit, limit, iree.VmVariantList(0))
            function, size = map(module.lookup_function, (self.entry, self._size_entry))
            with device.in_use():
                workspace = Workspace(device, context, size) if self.takes_workspace else None
            session = _Session(device, context, function, threading.Lock(), workspace)
            return self._sessions.setdefault(key, session)

    def workspace_bytes(self) -> int:
        """Enough for all calls so far."""
        return max((x.workspace.size for x in self._sessions.values() if x.workspace), default=0)

    def __call__(
        self,
        inputs: Sequence[Array],
        outputs: list[Array | None],
        ordinal: int = 0,
        views: Views | None = None,
    ) -> None:
        """Fills the outputs, which are new and dense, or Resident. One that is None becomes a NumPy array.

        Calls one after another can share `views`, if their inputs are the same dense arrays.
        """
        threads = 1 if self.target.backend != "cpu" or self.convention.is_serial else thread_count()
        if (calls := _observed.get()) is not None:
            calls.append((self, list(inputs), list(outputs)))
        key = os.getpid(), ordinal, threads, self._may_flush and caller_flushes()
        session = self._sessions.get(key) or self._open(*key[1:])
        try:
            if (views and views.device) or self._works_in_place(inputs, outputs):
                self._run_in_place(session, inputs, outputs, views or Views())
                return
            with session.device.in_use():
                self._run(session, inputs, outputs)
        except KilnError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            if assertion := re.search(r"FAILED_PRECONDITION; (.*?)(; |\n|$)", str(error)):
                raise failed_check(assertion[1]) from None
            if re.search("dlpack tensor data is missing|Cannot access (data pointer|storage)", str(error)):
                raise ArgumentError(
                    "a tensor has no memory of its own to read, like a fake or masked one, or one under vmap"
                ) from None
            raise ExecutionError(f"IREE failed: {error}") from None

    def _works_in_place(self, inputs: Sequence[Array], outputs: list[Array | None]) -> bool:
        """Whether the CPU can read and write the arrays as they are."""
        if self.target.backend != "cpu":
            return False
        for number, size in self._input_sizes:
            if getattr(inputs[number], "itemsize", None) != size:
                return False
        for number, size in self._output_sizes:  # noqa: SIM110
            if getattr(outputs[number], "itemsize", None) != size:
                return False
        return True

    def _invoke(self, session: _Session, passed: Sequence[Any]) -> Any:
        """The caller's references outlive the call, so that no thread of IREE's frees a Python object."""
        results = iree.VmVariantList(len(self._output_sizes) + 1)
        with session.lock:
            if session.workspace:
                session.workspace.invoke(session.function, passed, results)
            else:
                session.context.invoke(session.function, argument_list(passed), results)
        return results

    def _check(self, status: Array) -> None:
        if number := int(status):
            raise failed_check(self.convention.checks[number - 1])

    def _run_in_place(
        self, session: _Session, inputs: Sequence[Array], outputs: list[Array | None], views: Views
    ) -> None:
        """What `_run` does for such arrays, in half the time."""
        view, convention = session.device.view, self.convention
        if views.device is not session.device:
            views.inputs = [view(inputs[number]) for number in convention.inputs]
            if convention.checks:
                views.status = arrays.empty((), "int32")
                views.status_buffer = view(views.status).get_buffer()
            views.device = session.device
        passed = [*views.inputs, *[view(outputs[number]).get_buffer() for number in self._buffered]]
        if convention.checks:
            passed.append(views.status_buffer)
        results = self._invoke(session, passed)
        # After a failed check these hold the old values, and IREE may have copied them halfway.
        for position, number in enumerate(convention.outputs if self.overwriting else ()):
            if number in self.overwriting:
                _land(results.get_as_object(position, iree.HalBufferView), outputs[number])
        if convention.checks:
            self._check(views.status)

    def _target_for(self, output: Array | None, element: str) -> Array | None:
        if isinstance(output, Resident):
            return arrays.empty(output.parts.shape, _stored_dtype(output.parts, element))
        if output is None or not _differs(output, element):
            return output
        return arrays.empty(output.shape, DTYPE_OF_ELEMENT[element], arrays.place_of(output))

    def _run(self, session: _Session, inputs: Sequence[Array], outputs: list[Array | None]) -> None:
        device, convention = session.device, self.convention
        read = [_view(device, inputs[i], convention.input_elements[i]) for i in convention.inputs]
        written = [
            None if i in self.overwriting else self._target_for(outputs[i], convention.output_types[i][0])
            for i in convention.outputs
        ]
        if convention.checks:
            # Reading it from torch's memory is much quicker than through memory allocated for it.
            place = next((x.device for x in inputs if arrays.is_array(x) and arrays.is_on_gpu(x)), None)
            written.append(arrays.empty((), "int32", place))
        buffers = [None if array is None else device.buffer_for(array) for array in written]
        passed = [*read, *(buffer for buffer in buffers if buffer is not None)]
        device.await_writers(array for array in [*inputs, *written] if arrays.is_array(array))
        results = self._invoke(session, passed)

        staying = [
            position for position, i in enumerate(convention.outputs) if isinstance(outputs[i], Resident)
        ]
        for position, (array, buffer) in enumerate(zip(written, buffers, strict=True)):
            if array is None:
                view = results.get_as_object(position, iree.HalBufferView)
                element, _ = convention.output_types[convention.outputs[position]]
                array = written[position] = arrays.empty(view.shape, DTYPE_OF_ELEMENT[element])
                if array.size:
                    device.download(view.get_buffer(), array)
            elif not device.shares(array) and position not in staying:
                device.download(buffer, array)
        if convention.checks:
            self._check(written[-1])
        for number, array, buffer in zip(convention.outputs, written, buffers, strict=False):
            if (output := outputs[number]) is None:
                outputs[number] = array
            elif isinstance(output, Resident):
                output.hold(device, buffer, array)  # type: ignore[arg-type]
            elif output is not array:
                arrays.assign(output, array)
