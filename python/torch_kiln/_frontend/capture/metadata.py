"""Refuses a model that gives an existing tensor other memory or another shape, which no graph can express."""

from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from ...errors import CaptureError
from .origins import origin_of
from .reach import Reach
from .storages import Storages, constants_of, is_same_view, storage_of


def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


class DataAssignments(TorchFunctionMode):
    def __init__(self, storages: Storages, reach: Reach) -> None:
        super().__init__()
        self._storages, self._reach = storages, reach

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func != torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return func(*args, **kwargs or {})
        # `x.data += 1` writes in place, and then assigns the same memory.
        if not is_same_view(*map(self._storages.fake, args)):
            name = self._reach.name_of(args[0])
            raise CaptureError(f"the model assigns to '{name}.data'; use .data.copy_() instead")
        return None


def require_same_weights(traced: GraphModule) -> None:
    for node, _ in constants_of(traced.graph, traced):
        for user in node.users:
            is_reshaping = torch.Tag.inplace_view in getattr(user.target, "tags", ()) and user.args[0] is node
            if is_reshaping and user.target is not torch.ops.aten.detach_.default:
                raise CaptureError(
                    f"the model changes a tensor's shape or memory in place, at {origin_of(user)}"
                )
