"""Makes sizes that nobody declared dynamic, and numbers computed from them, behave as Python's own do."""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ...errors import CaptureError
from .origins import is_users

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_SYMBOLIC_REPR = {kind: vars(kind)["__repr__"] for kind in _PLAIN}
_GROWING_OPS = (operator.mul, operator.pow, operator.lshift)


def _is_asked_by_model() -> bool:
    """Whether the model has called the function that calls this."""
    frame: Any = sys._getframe(2)
    if frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)


def _fixed(number: Any) -> Any:
    """Its value now. The trace then holds for no other."""
    return _PLAIN[type(number)](number)


def _attribute(number: Any, name: str) -> Any:
    kind = type(number)
    if name == "__class__":
        return _PLAIN[kind] if _is_asked_by_model() else kind
    if hasattr(_PLAIN[kind], name) and not hasattr(kind, name) and _is_asked_by_model():
        return getattr(_fixed(number), name)
    return object.__getattribute__(number, name)


def _repr(number: Any) -> str:
    """`str` and f-strings come here too."""
    return repr(_fixed(number)) if _is_asked_by_model() else _SYMBOLIC_REPR[type(number)](number)


@contextlib.contextmanager
def as_plain_numbers() -> Iterator[None]:
    """For `isinstance(size, int)`, `size.real` and `f"{size}"`, which would otherwise differ from eager."""
    with contextlib.ExitStack() as stack:
        for kind in _PLAIN:
            stack.enter_context(mock.patch.multiple(kind, __getattribute__=_attribute, __repr__=_repr))
        yield


def require_no_overflow(graph: torch.fx.Graph) -> None:
    """A program computes in 64 bits. Each comparison becomes a guard, so later calls are checked too."""
    for node in graph.nodes:
        value = node.meta.get("val")
        can_grow = node.target in _GROWING_OPS and isinstance(value, torch.SymInt) and value.node.has_hint()
        if can_grow and not -(2**63) <= value < 2**63:
            raise CaptureError("an integer that the model computes from a size does not fit 64 bits")
