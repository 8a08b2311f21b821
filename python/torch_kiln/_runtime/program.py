"""A loaded program: compiled code with its weights, under the calling convention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ArgumentError
from .interface import Interface, Symbols, evaluate
from .iree_module import Function


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.numel() > 0 and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class Loaded:
    """Compiled code, with the inputs that never change."""

    def __init__(self, forward: Function, parameters: dict[int, torch.Tensor]) -> None:
        self._forward = forward
        self._parameters = [forward.borrow(i, parameters[i]) for i in forward.inputs if i in parameters]
        self._per_call = [index for index in forward.inputs if index not in parameters]

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        views = [self._forward.borrow(index, inputs[index]) for index in self._per_call]
        self._forward(views + self._parameters, outputs)


class Program:
    def __init__(self, interface: Interface, code_for: Callable[[Sequence[torch.Tensor]], Loaded]) -> None:
        """`code_for` receives the tensors of a call."""
        self.interface = interface
        self._code_for = code_for

    def output_shapes(self, symbols: Symbols) -> list[list[int]]:
        return [[evaluate(size, symbols) for size in output.shape] for output in self.interface.outputs]

    def __call__(self, leaves: Sequence[Any], shapes: list[list[int]]) -> Any:
        interface = self.interface
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        code = self._code_for(inputs)
        inputs += interface.state
        for index in interface.mutated:
            # Tracing took it to be contiguous, and so cannot tell if `x.contiguous().add_(1)` changes x.
            if index < len(inputs) - len(interface.state) and not inputs[index].is_contiguous():
                raise ArgumentError("the model changes an argument in place, so that must be contiguous")
            if sum(_share_memory(inputs[index], other) for other in inputs) > 1:
                raise ArgumentError(
                    "the model changes a tensor in place that shares memory with another input"
                )
        if interface.takes_seed:
            inputs.append(torch.randint(-(2**63), 2**63 - 1, (), device="cpu"))

        outputs = [
            torch.empty(shape, dtype=output.dtype, device="cpu")
            for shape, output in zip(shapes, interface.outputs, strict=True)
        ]
        code(inputs, outputs)

        for index, value in zip(reversed(interface.mutated), reversed(outputs), strict=False):
            inputs[index].detach().copy_(value)
        return interface.results.fill(outputs)
