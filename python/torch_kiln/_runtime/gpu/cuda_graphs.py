"""Repeats a recorded call on other memory. Its kernels start together, as a CUDA graph."""

import bisect
import ctypes
import itertools
import os
import weakref
from collections.abc import Sequence
from ctypes import c_size_t, c_uint, c_uint64, c_void_p

from .cuda_driver import KernelParameters, call, created, function
from .cuda_recorder import Command


class _Step:
    """A copy or a fill."""

    def __init__(self, command: Command) -> None:
        self.command, self.arguments = command, (c_uint64 * len(command.arguments))(*command.arguments)

    def commit(self) -> None:
        """Follows a change of its arguments."""

    def start(self, stream: int) -> None:
        call(self.command.name, *self.arguments, stream)


class _Kernel(_Step):
    def __init__(self, command: Command, graph: "_Graph") -> None:
        super().__init__(command)
        first, count = ctypes.addressof(self.arguments), len(self.arguments)
        pointers = (c_void_p * count)(*range(first, first + 8 * count, 8))
        kernel, *sizes = command.launch
        self._parameters = ctypes.byref(KernelParameters(kernel, (c_uint * 7)(*sizes), pointers))
        self._graph, self._node = graph, graph.append(self._parameters)

    def commit(self) -> None:
        call("cuGraphExecKernelNodeSetParams", self._graph.executable, self._node, self._parameters)


def _destroy(name: str, handle: int, process: int) -> None:
    if process == os.getpid():
        function(name)(handle)


class _Graph:
    """Kernels that run one after the other."""

    def __init__(self) -> None:
        self._graph = self._owned(created("cuGraphCreate", 0), "cuGraphDestroy")
        self._last, self.executable = c_size_t(), 0

    def _owned(self, handle: int, destructor: str) -> int:
        weakref.finalize(self, _destroy, destructor, handle, os.getpid()).atexit = False
        return handle

    def append(self, parameters: object) -> int:
        after = (ctypes.byref(self._last), 1) if self._last else (None, 0)
        self._last = c_size_t(created("cuGraphAddKernelNode", self._graph, *after, parameters))
        return self._last.value

    def instantiate(self) -> None:
        executable = created("cuGraphInstantiateWithFlags", self._graph, 0)
        self.executable = self._owned(executable, "cuGraphExecDestroy")

    def start(self, stream: int) -> None:
        call("cuGraphLaunch", self.executable, stream)


class Replay:
    def __init__(self, commands: Sequence[Command], addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """The other two are the spans of memory that may move, which do not overlap. The weights stay."""
        self._order: list[_Step | _Graph] = []
        steps: list[_Step] = []
        # A kernel without memory only made IREE keep an order.
        commands = [command for command in commands if command.addresses]
        for are_kernels, run in itertools.groupby(commands, lambda command: bool(command.launch)):
            if are_kernels:
                self._order.append(graph := _Graph())
                steps += [_Kernel(command, graph) for command in run]
                graph.instantiate()
            else:
                self._order += (others := list(map(_Step, run)))
                steps += others

        self._addresses: list[int | None] = list(addresses)
        self._uses: list[list[tuple[_Step, int, int]]] = [[] for _ in addresses]
        """For each span: a step, the position of its argument, and how far into the span that points."""
        ordered = sorted(span for span in zip(addresses, sizes, itertools.count()) if span[1])
        for step in steps:
            for position in step.command.addresses:
                address = step.arguments[position]
                if found := bisect.bisect_right(ordered, address, key=lambda span: span[0]):
                    start, size, number = ordered[found - 1]
                    if address < start + size:
                        self._uses[number].append((step, position, address - start))

    def start(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are where the spans lie now."""
        if addresses != self._addresses:
            # After an interrupt here, the next call sets every address.
            earlier, self._addresses = self._addresses, [None] * len(addresses)
            changed = set()
            for address, before, uses in zip(addresses, earlier, self._uses, strict=True):
                for step, position, offset in uses if address != before else ():
                    step.arguments[position] = address + offset
                    changed.add(step)
            for step in changed:
                step.commit()
            self._addresses = list(addresses)
        for each in self._order:
            each.start(stream)
