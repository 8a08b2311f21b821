"""CUDA's autocast, for a model that is traced on the host. It has other rules than the CPU's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ...errors import CaptureError
from ..decompositions.composites import python_kernels

State = tuple[bool, torch.dtype]
_KEY = DispatchKey.AutocastCUDA
# By PyTorch's autocast_mode.h. Each other op that has a rule computes in float32.
_NARROWED = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
""".split()
_TO_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()
)
_UNLESS_GIVEN_DTYPE = (
    "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum".split()
)
# Eager's casts for these happen within cuDNN's op, which no trace sees.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def autocast_dtypes() -> tuple[torch.dtype | bool, torch.dtype | bool]:
    """For the CPU and for CUDA, or False where autocast is off."""
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return on_cpu, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")


def _state_of(device: str) -> State:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


@contextlib.contextmanager
def _in_state(device: str, state: State) -> Iterator[None]:
    def enter(is_enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)

    before = _state_of(device)
    enter(*state)
    try:
        yield
    finally:
        enter(*before)


def _is_cast(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _with_casts(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name, narrow, dtype = op.overloadpacket.__name__, torch.get_autocast_dtype("cuda"), torch.float32
    if name == "binary_cross_entropy":
        raise CaptureError("as in eager, autocast refuses binary_cross_entropy; use its form with logits")
    if name in _NARROWED:
        dtype = narrow
    elif name in _TO_WIDEST:
        is_narrow = all(x.dtype == narrow for x in pytree.tree_leaves((args, kwargs)) if _is_cast(x))
        dtype = narrow if is_narrow else dtype
    is_given = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
        if not (is_given and name in _UNLESS_GIVEN_DTYPE):
            args, kwargs = pytree.tree_map_only(_is_cast, lambda x: x.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


@functools.cache
def _kernels() -> dict[OpOverload, dict[DispatchKey, Callable[..., Any]]]:
    ops = []
    for spelled in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY.name):
        namespace, _, name = spelled.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and not packet.startswith("_cudnn"):
            ops.append(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    return {op: {_KEY: functools.partial(_with_casts, op)} for op in ops}


class CudaAutocast:
    """A model that asks a tensor for its device hears "cpu", so here both names switch CUDA's autocast."""

    def __init__(self) -> None:
        self._first = _state_of("cuda")

    @contextlib.contextmanager
    def around_model(self) -> Iterator[None]:
        with _in_state("cpu", self._first), python_kernels(_kernels()):
            yield

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """One of the model's calls of PyTorch."""
        states = _state_of("cpu"), _state_of("cuda")
        is_enabled, dtype = next((state for state in states if state != self._first), self._first)
        if not any(enabled for enabled, _ in states):
            return function(*args, **kwargs)
        if is_enabled and getattr(function, "__name__", "") in _RECURRENT:
            raise CaptureError(
                "CUDA's autocast is not supported for a recurrent layer; convert it with .half()"
            )
        with (
            _in_state("cpu", (False, dtype)),
            _in_state("cuda", (is_enabled, dtype)),
            torch._C._IncludeDispatchKeyGuard(_KEY),
        ):
            return function(*args, **kwargs)
