"""A FakeTensorMode that neither changes real tensors nor makes up aliases."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from .reach import PLAIN_TENSORS
from .storages import is_dense, storage_of


@functools.cache
def _gives_new_tensors(op: OpOverload) -> bool:
    declares_alias = any(x.alias_info for x in [*op._schema.arguments, *op._schema.returns])
    return op.namespace == "aten" and not (declares_alias or op._can_decompose() or "unsafe" in op.name())


def fake_mode(env: ShapeEnv) -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=env, static_shapes=True)
    plain_dispatch = mode.dispatch

    def faked(x: torch.Tensor) -> torch.Tensor:
        return x if mode.is_our_fake(x) else mode.from_tensor(x)

    def apart(result: Any, source: torch.Tensor) -> Any:
        if not is_dense(result) or storage_of(result) != storage_of(source):
            return result
        return plain_dispatch(torch.ops.aten.clone.default, (), (result,), {})

    def dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):
            return plain_dispatch(func, types, args, kwargs or {})
        # The fake kernels would fix a symbolic number to make it complex. Its value decides no shape.
        if torch.Tag.pointwise in func.tags and any(torch.is_tensor(x) and x.is_complex() for x in args):
            args = pytree.tree_map_only((torch.SymInt, torch.SymFloat), lambda _: 2, args)
        # PyTorch really runs `counter += 1` on a real tensor while tracing.
        if func._schema.is_mutable:
            args = pytree.tree_map_only(torch.Tensor, faked, args)
        if not (
            args
            and type(args[0]) in (FakeTensor, *PLAIN_TENSORS)
            and is_dense(args[0])
            and _gives_new_tensors(func)
        ):
            return plain_dispatch(func, types, args, kwargs or {})
        # Some fake kernels give a view of their input where there is nothing to compute.
        results = plain_dispatch(func, types, args, kwargs or {})
        source = args[0] if isinstance(args[0], FakeTensor) else faked(args[0])
        return (
            tuple(apart(x, source) for x in results) if isinstance(results, tuple) else apart(results, source)
        )

    # Not a subclass, because torch.cond finds its rule by the mode's exact type.
    mode.dispatch = dispatch  # type: ignore[method-assign]
    return mode
