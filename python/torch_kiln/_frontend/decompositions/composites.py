"""Ops that PyTorch's Python dispatcher expands in the first trace, before any table of ours sees them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch._C import DispatchKey
from torch._dynamo.convert_frame import compile_lock
from torch._ops import OpOverload

_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
_EXPANSIONS: dict[OpOverload, Callable[..., Any]] = {}


def expands(op: OpOverload, expansion: Callable[..., Any]) -> None:
    """Takes the place of PyTorch's own expansion, for where that differs from eager or fixes a size."""
    _EXPANSIONS[op] = expansion


def _install(op: OpOverload, kernels: dict[Any, Any]) -> None:
    op.py_kernels = kernels
    op._dispatch_cache.clear()


@contextlib.contextmanager
def python_kernels(kernels: Mapping[OpOverload, dict[DispatchKey, Callable[..., Any]]]) -> Iterator[None]:
    """This changes the Python dispatcher for the whole process, which eager calls do not use."""
    with compile_lock, contextlib.ExitStack() as restore:
        for op, by_key in kernels.items():
            restore.callback(_install, op, op.py_kernels)
            _install(op, op.py_kernels | by_key)
        yield


def our_expansions() -> contextlib.AbstractContextManager[None]:
    return python_kernels({op: dict.fromkeys(_KEYS, expansion) for op, expansion in _EXPANSIONS.items()})
