"""The calling convention of kiln-runtime-interface, and arrays with the element types that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ArgumentError, failed_check
from . import arrays
from .arrays import DTYPE_OF_ELEMENT, Array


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

    def check(self, status: Array) -> None:
        if number := int(status):
            raise failed_check(self.checks[number - 1])


def _differs(array: Array, element: str) -> bool:
    return element in ("f32", "i32") and array.itemsize != 4


def stored_dtype(array: Array, element: str) -> str:
    return DTYPE_OF_ELEMENT[element] if _differs(array, element) else arrays.dtype_name(array)


def target_for(output: Array, element: str) -> Array:
    """What the code writes to: the output itself, or a new array with the element type `element`."""
    if not _differs(output, element):
        return output
    return arrays.empty(output.shape, DTYPE_OF_ELEMENT[element], arrays.place_of(output))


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
