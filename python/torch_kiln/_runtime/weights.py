"""From a model's weights to the parameters of its code, by running @prepare on the host."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import arrays
from .arrays import DTYPE_OF_ELEMENT, Array
from .code import Code
from .convention import converted

# IREE's compile time is quadratic in the number of a function's results.
PREPARED_AT_ONCE = 256


_IN_USE = weakref.WeakValueDictionary[bytes, Any]()
"""By checksum, the memory of all programs' parameters. Nothing writes to it."""


def _shared(array: Array, is_ours: bool = True) -> np.ndarray:
    """It uses the memory of another parameter with the same bytes, if there is one.

    An array that is ours is an `aligned_view`. Any other is copied.
    """
    key = arrays.checksum(array)
    if (memory := _IN_USE.get(key)) is None:
        memory = _IN_USE[key] = (array if is_ours else arrays.copied(array)).base
    return arrays.aligned_view(memory, array.shape, arrays.dtype_name(array))


def run_prepare(
    parts: Sequence[Code], weights: Mapping[int, Array], shares: bool = False
) -> dict[int, np.ndarray]:
    """The results are numbered after the graph's own inputs."""
    prepared: dict[int, np.ndarray] = {}
    for prepare in parts:
        count, types = len(prepare.convention.input_elements), prepare.convention.output_types
        first = len(prepared)
        for element, shape in types[first:][:PREPARED_AT_ONCE]:
            prepared[count + len(prepared)] = arrays.empty_weight(shape, DTYPE_OF_ELEMENT[element])
        inputs = [weights.get(number) for number in range(count)]
        prepare(inputs, [prepared.get(count + number) for number in range(len(types))])
        for number in range(count + first, count + len(prepared)) if shares else ():
            prepared[number] = _shared(prepared[number])
    return prepared


def _parameters(code: Code, weights: Mapping[int, Array], prepared: dict[int, Array]) -> dict[int, Array]:
    """Copies, so that a later change to the model cannot reach some weights and miss the prepared ones."""
    for number, length, members in code.convention.bundles:
        element = code.convention.input_elements[number]
        bundle = prepared[number] = arrays.empty((length,), DTYPE_OF_ELEMENT[element])
        bundle.fill(0)
        for member, start in members:
            weight = prepared.pop(member) if member in prepared else arrays.copied(weights[member])
            values = arrays.as_bytes(arrays.as_numpy(converted(weight, element))).view(bundle.dtype)
            bundle[start : start + values.size] = values
        prepared[number] = _shared(bundle)
    return {
        n: prepared[n] if n in prepared else _shared(weights[n], is_ours=False)
        for n in code.convention.parameters
    }


@dataclass(frozen=True)
class CodeWithoutWeights:
    forward: Code
    preparing: Sequence[Code]
    """@prepare for the host, in parts that each give some of its results."""

    def with_weights(self, weights: Mapping[int, Array]) -> Code:
        code = self.forward.unused_copy()
        code.take_parameters(_parameters(code, weights, run_prepare(self.preparing, weights, shares=True)))
        return code
