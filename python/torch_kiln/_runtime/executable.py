"""The callable that `compile` returns."""

import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..errors import ArgumentError
from .arguments import Arguments
from .program import Program

_REMEMBERED_CALLS = 1024


def _dtype_settings() -> Hashable:
    """The global settings that change what a model computes."""
    return torch.get_default_dtype(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


class Executable:
    """A compiled model. Call it as the model itself, and it gives the same structure of results.

    Results are new tensors, without gradients. Use `torch_kiln.compile` to make one.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        declared: Program | None,
        compile_for: Callable[[Arguments, bool], Program],
    ) -> None:
        """`compile_for(arguments, exactly)` compiles for these very sizes if `exactly` is set."""
        self._signature = signature
        self._declared = declared
        self._compile_for = compile_for
        self._programs = {_dtype_settings(): [declared] if declared else []}
        self._plans: dict[Hashable, tuple[Program, list[list[int]]]] = {}
        self._planning = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.bind(self._signature, args, kwargs)
        key = arguments.key(), _dtype_settings()
        plan = self._plans.get(key)
        if plan is None:
            with self._planning:
                if len(self._plans) >= _REMEMBERED_CALLS:
                    self._plans.clear()
                plan = self._plans[key] = self._plan(arguments)
        program, shapes = plan
        return program(arguments.leaves, shapes)

    def _plan(self, arguments: Arguments) -> tuple[Program, list[list[int]]]:
        if self._declared:
            self._declared.interface.check(arguments)
        programs, is_declared = self._programs.setdefault(_dtype_settings(), []), False
        for program in programs:
            try:
                symbols = program.interface.check(arguments)
            except ArgumentError:
                continue
            if program.interface.holds_for(symbols):
                return program, program.output_shapes(symbols)
            is_declared = True
        # Sizes within their declared bounds can still take another path through the model,
        # as a length of 1 often does. Such a call gets a program of its own.
        programs.append(self._compile_for(arguments, is_declared))
        return self._plan(arguments)
