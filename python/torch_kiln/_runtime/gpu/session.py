"""A call on a GPU: its arrays go there, the code runs or is replayed, and the results come back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import iree.runtime as iree

from .. import arrays
from ..arrays import DTYPE_OF_ELEMENT, Array
from ..convention import converted, target_for
from ..devices import view_as
from ..session import Session
from .cuda import Cuda
from .cuda_graphs import Replay
from .device import Block, Copies, Gpu, Operand
from .resident import Resident

_MOST_REPLAYS, _MOST_SHAPES = 256, 4096


def _copy(transfer: Callable[[Copies], None], operands: Iterable[Operand]) -> None:
    """Those that have their values in two places."""
    copies = [
        (arrays.as_bytes(arrays.as_numpy(x.array)), x.block) for x in operands if x.block and x.array.nbytes
    ]
    if copies:
        transfer(copies)


class GpuSession(Session):
    device: Gpu

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._blocks: dict[Hashable, Block] = {}
        """For the host's arrays. They are kept for the next call, since allocating takes milliseconds."""
        self._status = arrays.empty((), "int32")
        self._seen: dict[Hashable, bool] = {}
        """By the shapes of a call, whether it may be worth recording."""
        self._replays: dict[Hashable, Replay] = {}

    def _operand(self, role: Hashable, array: Array) -> Operand:
        if arrays.is_on_gpu(array):
            return Operand(array)
        block = self._blocks.get(role)
        if block is None or block.buffer.byte_length() < array.nbytes:
            block = self._blocks[role] = Block(self.device.allocate(array.nbytes))
        return Operand(array, block)

    def _input(self, number: int, given: Array | Resident) -> Operand:
        element = self._convention.input_elements[number]
        if isinstance(given, Resident):
            return given.on(self.device, element)
        return self._operand(number, arrays.dense(converted(given, element)))

    def _output(self, number: int, given: Array | Resident) -> Operand:
        like = given.parts if isinstance(given, Resident) else given
        return self._operand(("output", number), target_for(like, self._convention.output_types[number][0]))

    def run(self, inputs: Sequence[Array], outputs: list[Array | None]) -> None:
        with self.device.lock, self.device.in_use():
            try:
                self._run(inputs, outputs)
            except KeyboardInterrupt:
                # The kernels still use the workspace and the arrays.
                self.device.wait()
                raise

    def _run(self, inputs: Sequence[Array], outputs: list[Array | None]) -> None:
        gpu, convention = self.device, self._convention
        read = {n: self._input(n, inputs[n]) for n in convention.inputs}
        by_identity = {id(inputs[n]): operand for n, operand in read.items()}
        overwritten = {n: by_identity[id(outputs[n])] for n in convention.overwriting}
        sized = (n for n in convention.outputs if n not in overwritten and outputs[n] is not None)
        written = {n: self._output(n, outputs[n]) for n in sized}
        status = [self._operand("status", self._status)] if convention.checks else []
        gpu.follow([*read.values(), *written.values()])
        _copy(gpu.upload, (x for n, x in read.items() if not isinstance(inputs[n], Resident)))

        results = self._execute(list(read.values()), [*written.values(), *status])
        for position, number in enumerate(convention.outputs if results else ()):
            if number not in written:
                result = results.get_as_object(position, iree.HalBufferView)
                if number in overwritten:
                    gpu.land(result, overwritten[number])
                else:
                    array = arrays.empty(result.shape, DTYPE_OF_ELEMENT[convention.output_types[number][0]])
                    written[number] = Operand(array, gpu.block_of(result))

        leaving = [x for n, x in written.items() if not isinstance(outputs[n], Resident)]
        _copy(gpu.download, [*leaving, *status])
        gpu.wait()
        if status:
            convention.check(self._status)
        # Only now, so that a call that raises changes no argument on the host.
        _copy(gpu.download, (x for n, x in overwritten.items() if not isinstance(outputs[n], Resident)))
        for number, operand in (written | overwritten).items():
            self._deliver(number, operand, outputs, number in overwritten)

    def _deliver(self, number: int, operand: Operand, outputs: list[Array | None], is_input: bool) -> None:
        output = outputs[number]
        if output is None:
            outputs[number] = operand.array
        elif isinstance(output, Resident):
            # The old state's memory takes the next call's result.
            state = output.on(self.device, self._convention.output_types[number][0])
            if not is_input and state.block:
                self._blocks["output", number], state.block = state.block, operand.block
        elif output is not operand.array:
            arrays.assign(output, operand.array)
        elif is_input and arrays.place_of(output) is not None:
            arrays.note_change(output)

    def _passed(self, read: Sequence[Operand], written: Sequence[Operand]) -> list[Any]:
        view = self.device.view
        views = [view_as(x.block.buffer, x.array) if x.block else view(x.array) for x in read]
        return views + [x.block.buffer if x.block else view(x.array).get_buffer() for x in written]

    def _execute(self, read: Sequence[Operand], written: Sequence[Operand]) -> Any:
        """Gives IREE's results, or None for a replay, which may not have finished."""
        gpu, workspace = self.device, self.workspace
        # Code with a workspace is the same for the same shapes: it never looks at a value on the host.
        if isinstance(gpu, Cuda) and gpu.recorder and workspace:
            shapes = tuple(x.array.shape for x in read)
            replay = self._replays.get(shapes)
            if replay or (self._seen.get(shapes) and len(self._replays) < _MOST_REPLAYS):
                block = workspace.take()
                try:
                    if replay:
                        return replay.start(gpu.addresses([*read, *written], block), gpu.stream)
                    return self._record(gpu, shapes, list(read), written, block)
                finally:
                    workspace.give_back(block)
            if len(self._seen) >= _MOST_SHAPES:
                self._seen.clear()
            self._seen.setdefault(shapes, True)
        passed = self._passed(read, written)
        # IREE has a stream of its own.
        gpu.wait()
        return self.invoke(passed)

    def _record(
        self, gpu: Cuda, shapes: Hashable, read: list[Operand], written: Sequence[Operand], workspace: Any
    ) -> Any:
        # Each address must tell which argument it belongs to.
        for group in arrays.overlapping_groups([x.array for x in read]):
            for position in group:
                if not read[position].block:
                    read[position] = Operand(read[position].array.clone())
        passed = [*self._passed(read, written), workspace]
        gpu.wait()
        assert gpu.recorder
        with gpu.recorder.recording() as recording:
            results = self._invoke(passed)
        self._seen[shapes] = False
        if recording.is_complete and any(x.launch and x.addresses for x in recording.commands):
            sizes = [*(x.array.nbytes for x in (*read, *written)), workspace.byte_length()]
            self._replays[shapes] = Replay(
                recording.commands, gpu.addresses([*read, *written], workspace), sizes
            )
        return results
