"""Traces a model that lives on CUDA as if it were on the CPU, so that one graph serves every device.

Tensors made under inference_mode are replaced too, since PyTorch lets no trace write to them.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..._runtime.arrays import identity
from ...errors import CaptureError
from .autocast import CudaAutocast
from .tf32 import tf32_settings


def _names_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _needs_stand_in(value: Any) -> bool:
    is_real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
    # Dynamo, which runs torch.cond, cannot ask this; a branch writes to no weight anyway.
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_dynamo_compiling()
    is_for_inference = is_plain and value.is_inference()
    return is_real and (value.is_cuda or is_for_inference) and value.layout == torch.strided


class OnHost(TorchFunctionMode):
    def __init__(self, is_on_cuda: bool = False) -> None:
        super().__init__()
        self.autocast = CudaAutocast() if is_on_cuda else None
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._copies: dict[Hashable, torch.Tensor] = {}
        self._originals: dict[Hashable, torch.Tensor] = {}
        self.tf32 = tf32_settings()
        """What the settings have allowed throughout, since the model can change them too."""

    def original(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._originals.get(identity(tensor), tensor)

    def moved(self, value: Any) -> Any:
        if not _needs_stand_in(value):
            return value
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if (key := identity(value)) not in self._copies:
                # Whole storages, so that views stay views of each other.
                storage = value.untyped_storage()
                if storage.data_ptr() not in self._storages:
                    self._storages[storage.data_ptr()] = storage.cpu()
                copy = self._copies[key] = torch.empty(0, dtype=value.dtype, device="cpu").set_(
                    self._storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride()
                )
                copy.requires_grad_(value.requires_grad)
                self._originals[identity(copy)] = value
        return self._copies[key]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.autocast and torch.is_autocast_enabled("cuda"):
            raise CaptureError("autocast for CUDA needs a module or an argument that is on CUDA")
        if not torch.compiler.is_dynamo_compiling() and (now := tf32_settings()) != self.tf32:
            self.tf32 = self.tf32[0] and now[0], self.tf32[1] and now[1]
        if func is torch.Tensor.cuda:
            return self.moved(args[0])
        if func is torch.Tensor.to and len(args) > 1 and _names_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        args = [torch.device("cpu") if isinstance(x, torch.device) and x.type == "cuda" else x for x in args]
        if _names_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": torch.device("cpu")}
        given = [*args, *kwargs.values()]
        if any(
            _needs_stand_in(x) for part in given for x in (part if isinstance(part, list | tuple) else [part])
        ):
            args, kwargs = pytree.tree_map(self.moved, (args, kwargs))
        if self.autocast and not torch.compiler.is_dynamo_compiling():
            return self.autocast.call(func, args, kwargs)
        return func(*args, **kwargs)
