"""Notes the real tensors whose values Python reads during a trace, where they become constants."""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ...errors import CaptureError
from . import compiling_flag
from .origins import Finder, Origin
from .reach import PLAIN_TENSORS
from .storages import constants_of, storage_of, storages_in
from .weights import Weight

_NOTED = frozenset([torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace])


def _sources(fake: FakeTensor, tracer: Any) -> list[torch.Tensor]:
    """The real tensors that it was computed from."""
    pending, seen = get_proxy_slot(fake, tracer, [], lambda x: [x.proxy.node]), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return [x for node, x in constants_of(tracer.graph, tracer.root) if node in seen]


def _is_known(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or getattr(value, "constant", None) is not None


class _NumbersInLists(TorchFunctionMode):
    """`torch.tensor([a, b])` reads its items without the dispatcher."""

    def __init__(self, note: Callable[[Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func in (
            torch.tensor,
            torch.as_tensor,
            torch.Tensor.new_tensor,
        ):
            self._note([x for x in args if isinstance(x, list | tuple)])
        return func(*args, **kwargs or {})


class ValueReads:
    def __init__(self) -> None:
        self._reads: list[tuple[torch.Tensor, Origin | None, compiling_flag.Line | None]] = []
        self._storages: set[int] = set()
        self._tracer: Any = None

    def _note(self, values: Any) -> None:
        for x in pytree.tree_leaves(values):
            if isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor):
                self._reads.append((x, Finder().find(), compiling_flag.suspect()))
                self._storages |= storages_in(x)
            elif isinstance(x, FakeTensor) and x.constant is not None:
                # PyTorch really computes simple ops on small real tensors, such as `self.step + 1`.
                self._note([y for y in _sources(x, self._tracer) if not isinstance(y, FakeTensor)])

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._note(x)
            with contextlib.nullcontext() if isinstance(x, FakeTensor) else _disable_current_modes():
                result = method(x, *args, **kwargs)
            if isinstance(result, np.ndarray):
                # A write would reach the tensor once, now.
                result.flags.writeable = False
            return result

        return read

    @contextlib.contextmanager
    def recorded(self, name_of: Callable[[torch.Tensor], str]) -> Iterator[None]:
        """Use this inside make_fx. `name_of` names one of the model's tensors."""
        mode: Any = get_proxy_mode()
        traced_dispatch, self._tracer = mode.__torch_dispatch__, mode.tracer

        def dispatch(_: Any, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _NOTED.isdisjoint(func.tags):
                return traced_dispatch(func, kinds, args, kwargs)
            # A size that depends on known values becomes a constant too.
            sizes_by_data = torch.Tag.dynamic_output_shape in func.tags
            is_known = sizes_by_data and all(map(_is_known, pytree.tree_leaves(args)))
            if is_known or torch.Tag.data_dependent_output in func.tags:
                self._note(args)
            # This need not wait for the end of both traces.
            is_write = torch.Tag.inplace in func.tags and torch.Tag.inplace_view not in func.tags
            if is_write and type(args[0]) in PLAIN_TENSORS and storages_in(args[0]) & self._storages:
                self.require_none_of([Weight(name_of(args[0]), args[0])])
            return traced_dispatch(func, kinds, args, kwargs)

        with (
            mock.patch.object(mode, "__torch_dispatch__", types.MethodType(dispatch, mode)),
            _NumbersInLists(self._note),
            # These two read memory without the dispatcher.
            mock.patch.object(torch.Tensor, "tolist", self._noting(torch.Tensor.tolist)),
            mock.patch.object(torch.Tensor, "numpy", self._noting(torch.Tensor.numpy)),
        ):
            yield

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, *_ in self._reads]

    def require_none_of(self, state: Iterable[Weight]) -> None:
        names = {storage_of(weight.tensor): weight.name for weight in state}
        for tensor, origin, suspect in self._reads:
            if name := names.get(storage_of(tensor)):
                compiling_flag.blame(suspect)
                raise CaptureError(
                    f"the model changes '{name}' and also uses it as a Python number"
                    f"{f', at {origin}' if origin else ''}; use a .clone() of it there"
                )
