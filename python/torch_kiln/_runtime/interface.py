"""What a compiled program takes and gives, and the checks of a call against that.

A program's inputs are, in order: the call's tensors, the model's mutable state, the
random seed if it needs one, and the weights. Its outputs are the model's results and
then the new value of each input that the model changes in place.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..errors import ArgumentError
from .arguments import Arguments, guard_key
from .results import ResultTemplate

Symbols = dict[str, int]


def evaluate(formula: int | str, symbols: Symbols) -> Any:
    """A formula is Python that PyTorch printed from a symbolic size or guard."""
    return formula if isinstance(formula, int) else eval(formula, {"math": math, "torch": torch}, symbols)


@dataclass(frozen=True)
class DynamicSize:
    """A declared size of `scale * symbol + offset`. The bounds are the symbol's."""

    symbol: str
    label: str
    low: int
    high: float
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        scaled = self.label if self.scale == 1 else f"{self.scale}*{self.label}"
        return f"{scaled}{self.offset:+}" if self.offset else scaled

    def solve(self, size: int, symbols: Symbols) -> str:
        """Adds the symbol's value to `symbols`, or returns why `size` does not fit."""
        value, rest = divmod(size - self.offset, self.scale)
        if rest:
            return f"{size} is not of the form {self}"
        if not self.low <= value <= self.high:
            return f"{self.label} = {value} is outside [{self.low}, {self.high}]"
        if symbols.setdefault(self.symbol, value) != value:
            return f"{self.label} is {value} here and {symbols[self.symbol]} before"
        return ""


@dataclass(frozen=True)
class TensorParameter:
    dtype: torch.dtype
    shape: tuple[int | DynamicSize, ...]

    def mismatch(self, given: Any, symbols: Symbols) -> str:
        if not isinstance(given, torch.Tensor):
            return f"must be a tensor, not {given!r}"
        if given.dtype != self.dtype:
            return f"must have dtype {self.dtype}, not {given.dtype}"
        wrong_shape = f"must have shape [{', '.join(map(str, self.shape))}], not {list(given.shape)}"
        if given.dim() != len(self.shape):
            return wrong_shape
        for expected, size in zip(self.shape, given.shape, strict=True):
            if isinstance(expected, int):
                if size != expected:
                    return wrong_shape
            elif problem := expected.solve(size, symbols):
                return f"{wrong_shape}: {problem}"
        return ""


@dataclass(frozen=True)
class ConstantParameter:
    value: Hashable

    def mismatch(self, given: Any, symbols: Symbols) -> str:
        if not isinstance(given, torch.Tensor) and guard_key(given) == guard_key(self.value):
            return ""
        shown = "a tensor" if isinstance(given, torch.Tensor) else repr(given)
        return (
            f"was compiled as the constant {self.value!r} and cannot be {shown}; pass a tensor "
            "when compiling, or compile without examples to recompile for each new value"
        )


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Interface:
    structure: pytree.TreeSpec
    parameters: dict[str, TensorParameter | ConstantParameter]
    """By name, one for each leaf of the arguments."""
    guards: tuple[str, ...]
    """Formulas that tracing assumed of the symbols."""
    state: tuple[torch.Tensor, ...]
    takes_seed: bool
    outputs: tuple[Output, ...]
    results: ResultTemplate
    mutated: tuple[int, ...]
    """For each of the last outputs, the input that it is written back to."""

    def check(self, arguments: Arguments) -> Symbols:
        """Raises unless the arguments are as declared."""
        if arguments.structure != self.structure:
            expected, given = (", ".join(names) or "none" for names in (self.parameters, arguments.names()))
            detail = "in other containers" if expected == given else f"but got: {given}"
            raise ArgumentError(f"the model was compiled for the arguments: {expected}; {detail}")
        symbols: Symbols = {}
        for (name, parameter), leaf in zip(self.parameters.items(), arguments.leaves, strict=True):
            if problem := parameter.mismatch(leaf, symbols):
                raise ArgumentError(f"argument '{name}' {problem}")
        return symbols

    def holds_for(self, symbols: Symbols) -> bool:
        return all(evaluate(guard, symbols) for guard in self.guards)
