"""Steers PyTorch's Python code for packed sequences past its reads of sizes that depend on the lengths."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from ..decompositions.layers.packing import pack_padded, pad_packed, sequences_of
from .patches import replaced_in_this_thread

aten = torch.ops.aten
_OURS: dict[Any, Callable[..., Any]] = {
    spelling: ours
    for name, ours in (("_pack_padded_sequence", pack_padded), ("_pad_packed_sequence", pad_packed))
    for spelling in (getattr(torch, name), getattr(aten, name), getattr(aten, name).default)
}


def _is_running(function: Callable[..., Any]) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


class _Packing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        # That function compares this size with `total_length`, which `pad_packed` does at run time.
        if func is Tensor.size and args[0].dim() == 1 and _is_running(pad_packed_sequence):
            return -1
        # For `lengths.tolist()`. Only `torch.tensor` keeps the numbers of a list symbolic.
        if func is torch.as_tensor and len(args) == 1 and isinstance(args[0], list | tuple):
            func = torch.tensor if any(isinstance(x, torch.SymInt) for x in args[0]) else func
        return _OURS.get(func, func)(*args, **kwargs or {})


def _forward(pytorchs: Callable[..., Any], layer: Any, input: Any, hx: Any = None) -> Any:
    """PyTorch's reads the number of sequences from `batch_sizes`."""
    if not isinstance(input, PackedSequence):
        return pytorchs(layer, input, hx)
    data, batch_sizes, order, inverse = input
    layer._update_flat_weights()
    layer.check_input(data, batch_sizes)
    is_lstm = layer.mode == "LSTM"
    count = sequences_of(batch_sizes).lengths.size(0) if order is None else order.size(0)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + is_lstm]
    shapes = [(layer.num_layers * (1 + layer.bidirectional), count, width) for width in widths]
    if hx is None:
        states = [torch.zeros(shape, dtype=data.dtype) for shape in shapes]
    else:
        hx = layer.permute_hidden(hx, order)
        states = list(hx) if is_lstm else [hx]
    for state, shape in zip(states, shapes, strict=True):
        torch._check(state.dim() == 3, lambda: "the state for a packed sequence must have 3 dimensions")
        for size, expected in zip(state.shape, shape, strict=True):
            torch._check(size == expected, functools.partial("Expected hidden size {}".format, shape))
    options = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    data, *last = getattr(torch, layer.mode.lower())(
        data, batch_sizes, states if is_lstm else states[0], layer._flat_weights, *options
    )
    hidden = layer.permute_hidden(tuple(last) if is_lstm else last[0], inverse)
    return PackedSequence(data, batch_sizes, order, inverse), hidden


@contextlib.contextmanager
def with_packed_sequences() -> Iterator[None]:
    """The model is called within this."""
    with _Packing(), contextlib.ExitStack() as patches:
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            ours = functools.partial(_forward, kind.forward)
            patches.enter_context(replaced_in_this_thread(kind, "forward", ours))
        yield
