"""Runs one call compiled and in eager, from the same state, and measures the differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree

from ..._frontend.capture import Model
from ..._frontend.capture.aliases import fill, strided_copy
from ..._frontend.capture.arguments import Arguments
from ..._frontend.capture.python_state import PythonState, undo
from ..._frontend.capture.weights import weight_names
from ..._frontend.importer import TF32_ATTRIBUTE
from ..._runtime import arrays
from ..._runtime.interface import spelled
from ..._runtime.nesting import named_arrays
from ...errors import ArgumentError, ExecutionError
from ..executable import CompilingExecutable
from ..traces import Trace

# Whole models stay within these, although their sums are in another order than eager's.
_RTOL = {
    **{"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-10},
    **{"complex64": 1e-4, "complex128": 1e-10},
}
# A Python float may have come from float32. This dtype keeps its value, and tells it from a float64 tensor.
_NUMBER = np.dtype(np.longdouble)
_RTOL[_NUMBER.name] = _RTOL["float32"]
# 10,000 in bfloat16.
_SMALLEST_MASK = 9984


@dataclass(frozen=True)
class Difference:
    name: str
    error: float
    problem: str = ""
    """Empty within the tolerance."""


def _largest(got: np.ndarray, wanted: np.ndarray, dtype: np.dtype) -> float:
    """Of the expected values. Masks do not count: those near the dtype's end, and huge ones met exactly."""
    sizes = np.abs(wanted)
    is_met = (sizes >= _SMALLEST_MASK) & (got == wanted)
    return float(sizes.max(initial=0, where=(sizes < float(ml_dtypes.finfo(dtype).max) / 2) & ~is_met))


def _with_marked_floats(result: Any) -> Any:
    return pytree.tree_map_only(float, lambda x: np.array(x, _NUMBER), result)


def _outcome(call: Callable[..., Any], arguments: Arguments, whole: "_Whole") -> dict[str, np.ndarray]:
    """The results of a call, and what it leaves in its arguments and in the state, which is then restored."""
    leaves = [strided_copy(x) if isinstance(x, torch.Tensor) else x for x in arguments.leaves]
    bound, attributes = arguments.bound(leaves), whole.attributes
    before = [(x.detach(), x.clone()) for x in whole.trace.state()]
    try:
        with attributes.recorded():
            result = call(*bound.args, **bound.kwargs)
        outcome: dict[str, Any] = named_arrays(_with_marked_floats(result))
        for path, leaf, given in zip(arguments.paths(), leaves, arguments.leaves, strict=True):
            if isinstance(leaf, torch.Tensor) and not np.array_equal(_bytes_of(leaf), _bytes_of(given)):
                outcome[f"argument {spelled(path)}"] = leaf
        outcome |= dict(zip(whole.names, whole.trace.state(), strict=True))
        return {name: arrays.copied(x) for name, x in outcome.items()}
    finally:
        undo(attributes.changes())
        for tensor, old in before:
            fill(tensor, old)


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return arrays.as_bytes(arrays.as_numpy(tensor))


def _in_eager(model: Model) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return model.function(*args, **kwargs)
        except Exception as error:
            raise ArgumentError(f"eager fails on these arguments: {type(error).__name__}: {error}") from error

    return call


class _Whole:
    """What the whole model changes, which covers each part of it."""

    def __init__(self, model: Model, trace: Trace) -> None:
        self.trace, names = trace, weight_names(model.module)
        self.attributes = PythonState(model.function)
        """One for all runs: only the eager one, which comes first, shows which names the model assigns."""
        self.names = [f"state {names.get(arrays.identity(x), n)}" for n, x in enumerate(trace.state())]


class Trial:
    def __init__(self, rtol: float | None, atol: float | None) -> None:
        self._rtol, self._atol = rtol, atol
        self._whole: Any = None
        self._uses_tf32 = False

    def _difference(self, name: str, actual: np.ndarray, expected: np.ndarray) -> Difference:
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            types = (f"{x.dtype.name}{list(x.shape)}" for x in (actual, expected))
            return Difference(name, np.inf, f"{name} is {' instead of '.join(types)}")
        is_float = expected.dtype.name in _RTOL
        # TF32 has the mantissa of float16.
        precision = "float16" if self._uses_tf32 and expected.dtype == np.float32 else expected.dtype.name
        rtol = _RTOL.get(precision, 0) if self._rtol is None else self._rtol
        # A long double holds every int64.
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64 if is_float else np.longdouble
        got, wanted = actual.astype(wide), expected.astype(wide)
        atol = self._atol
        if atol is None:
            atol = rtol * _largest(got, wanted, expected.dtype) if is_float else 0
        with np.errstate(all="ignore"):
            is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            errors = np.where(is_same, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf))
            is_wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
        if not is_wrong.any():
            return Difference(name, float(errors.max(initial=0)))
        at = np.unravel_index(np.argmax(np.where(is_wrong, errors, -1)), errors.shape)
        return Difference(
            name,
            float(errors.max()),
            f"{name}: {is_wrong.sum()} of {is_wrong.size} elements are off, by up to {float(errors[at]):.3g} "
            f"({actual[at]!s} instead of {expected[at]!s}, at {list(map(int, at))})",
        )

    def eager_results(self, model: Model, arguments: Arguments) -> dict[str, np.ndarray]:
        with torch.no_grad():
            return _outcome(_in_eager(model), arguments, self._whole)

    def differences(self, compiled: CompilingExecutable, arguments: Arguments) -> list[Difference]:
        trace = compiled.trace_for(arguments)
        if trace.interface.takes_seed:
            raise ArgumentError(
                "the model draws random numbers, and a compiled model draws others than eager; "
                "if they are for dropout, call model.eval()"
            )
        self._uses_tf32 |= TF32_ATTRIBUTE in trace.source.text
        self._whole = self._whole or _Whole(compiled.model, trace)
        expected = self.eager_results(compiled.model, arguments)
        try:
            with torch.no_grad():
                actual = _outcome(compiled, arguments, self._whole)
        except ExecutionError as error:
            return [Difference("", np.inf, f"the call raises, which eager's does not: {error}")]
        return [
            self._difference(name, actual[name], expected[name])
            if name in actual and name in expected
            else Difference(name, np.inf, f"{name} is {'not ' * (name in expected)}given or changed")
            for name in expected | actual
        ]
