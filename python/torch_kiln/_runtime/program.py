"""A loaded program: compiled code with its weights, under the calling convention."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import ArgumentError
from .interface import Interface, Symbols, evaluate
from .iree_module import Function, borrow


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.numel() > 0 and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class Program:
    def __init__(self, interface: Interface, forward: Function, parameters: dict[int, torch.Tensor]) -> None:
        """`parameters` are the inputs that never change, by number."""
        self.interface = interface
        self._forward = forward
        self._parameters = [borrow(parameters[index]) for index in forward.inputs if index in parameters]
        self._per_call = [index for index in forward.inputs if index not in parameters]

    def output_shapes(self, symbols: Symbols) -> list[list[int]]:
        return [[evaluate(size, symbols) for size in output.shape] for output in self.interface.outputs]

    def __call__(self, leaves: Sequence[Any], shapes: list[list[int]]) -> Any:
        interface = self.interface
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] + list(interface.state)
        for index in interface.mutated:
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
        self._forward([borrow(inputs[index]) for index in self._per_call] + self._parameters, outputs)

        for index, value in zip(reversed(interface.mutated), reversed(outputs), strict=False):
            inputs[index].detach().copy_(value)
        return interface.results.fill(outputs)
