"""A call's arguments, as a flat list of tensors and constants."""

import enum
import inspect
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ..errors import ArgumentError

# Values that cannot change behind a guard's back.
IMMUTABLE = (
    *(types.NoneType, bool, int, float, complex, str, bytes, range, enum.Enum, type),
    *(types.EllipsisType, types.FunctionType, types.BuiltinFunctionType),
    *(np.number, np.bool_),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def guard_key(constant: Any) -> tuple[Any, Any]:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0; NaN equals itself."""
    return type(constant), repr(constant) if isinstance(constant, float | complex | np.inexact) else constant


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Arguments:
    """Arguments by parameter name, so that it does not matter which were passed by keyword."""

    signature: inspect.Signature
    leaves: list[Any]
    structure: pytree.TreeSpec

    @staticmethod
    def bind(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        try:
            named = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"the arguments do not fit the model's signature: {error}") from None
        return Arguments(signature, *pytree.tree_flatten(named))

    def bound(self, leaves: Sequence[Any]) -> inspect.BoundArguments:
        """The same call, with other leaves."""
        return inspect.BoundArguments(self.signature, pytree.tree_unflatten(leaves, self.structure))

    def names(self) -> list[str]:
        """A name for each leaf, like `batch['ids']`."""
        numbered = pytree.tree_unflatten(range(len(self.leaves)), self.structure)
        paths = [path for path, _ in pytree.tree_flatten_with_path(numbered)[0]]
        return [str(getattr(first, "key", first)) + pytree.keystr(tuple(rest)) for first, *rest in paths]

    def key(self) -> Hashable:
        """Equal for calls that a compiled program cannot tell apart."""
        return self.structure, *(self._leaf_key(index) for index in range(len(self.leaves)))

    def _leaf_key(self, index: int) -> Hashable:
        leaf = self.leaves[index]
        if isinstance(leaf, torch.Tensor):
            if leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested:
                return leaf.dtype, leaf.shape
            problem = f"a {leaf.layout} tensor on {leaf.device}; only dense CPU tensors are supported"
        elif isinstance(leaf, IMMUTABLE):
            return guard_key(leaf)
        else:
            problem = (
                f"a {type(leaf).__name__}; pass tensors and constants, in lists, tuples, dicts "
                "or classes registered with torch.utils._pytree"
            )
        raise ArgumentError(f"argument '{self.names()[index]}' is {problem}")
