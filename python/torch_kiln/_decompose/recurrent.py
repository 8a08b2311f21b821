"""RNN, GRU and LSTM. A sequence of dynamic length becomes a loop; PyTorch unrolls one of fixed length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn.functional import linear

from .composites import expands
from .loops import repeat
from .registry import aten

Tensors = Sequence[torch.Tensor]
Cell = Callable[[torch.Tensor, torch.Tensor, Tensors], Tensors]
"""From the weighted input, the weighted hidden state and the state, to the next state."""


def _lstm(inner: torch.Tensor, hidden: torch.Tensor, state: Tensors) -> Tensors:
    admit, keep, candidate, emit = (inner + hidden).chunk(4, 1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(inner: torch.Tensor, hidden: torch.Tensor, state: Tensors) -> Tensors:
    reset, keep, _ = (inner + hidden).sigmoid().chunk(3, 1)
    candidate = (inner.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return [(state[0] - candidate) * keep + candidate]


def _scan(cell: Cell, x: torch.Tensor, state: Tensors, weights: Tensors, has_biases: bool) -> Tensors:
    """One direction of one layer: its outputs, and then its last state."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = (
        rest if has_biases else (None, hidden_weight.new_zeros(hidden_weight.size(0)), *rest)
    )
    count = len(state)

    def step(t: torch.Tensor, outputs: torch.Tensor, *others: torch.Tensor) -> Tensors:
        state, (inputs, weight, bias, *projection) = others[:count], others[count:]
        hidden, *memory = cell(inputs.index_select(0, t[None])[0], linear(state[0], weight, bias), state)
        hidden = linear(hidden, *projection) if projection else hidden
        return outputs.index_put([t[None]], hidden[None]), hidden, *memory

    outputs = x.new_zeros(x.size(0), *state[0].shape)
    fixed: list[Any] = [linear(x, input_weight, input_bias), hidden_weight, hidden_bias, *projection]
    return repeat(x.size(0), step, [outputs, *state], fixed)


def _looped_layer(
    cell: Cell, x: torch.Tensor, state: Tensors, weights: Tensors, has_biases: bool, directions: int
) -> Tensors:
    """The outputs of a layer's directions side by side, and then their last states."""
    each, halves, last_states = len(weights) // directions, [], []
    for backwards in range(directions):
        own = weights[backwards * each : (backwards + 1) * each]
        outputs, *last = _scan(
            cell, x.flip(0) if backwards else x, [s[backwards] for s in state], own, has_biases
        )
        halves.append(outputs.flip(0) if backwards else outputs)
        last_states.append(last)
    return torch.cat(halves, 2), *map(torch.stack, zip(*last_states, strict=True))


def _network(
    unrolled: Callable[..., Any],
    cell: Cell,
    x: torch.Tensor,
    initial: Any,
    weights: Tensors,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    states = [initial] if torch.is_tensor(initial) else initial
    is_static, last_states = isinstance(x.size(int(batch_first)), int), []
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, len(weights) // layers
    # One layer at a time, since PyTorch's expansion leaves out the dropout between them.
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        state = [s[layer * directions : (layer + 1) * directions] for s in states]
        own = weights[layer * each : (layer + 1) * each]
        if is_static:
            given = state[0] if torch.is_tensor(initial) else state
            x, *last = unrolled(x, given, own, has_biases, 1, 0.0, train, bidirectional, False)
        else:
            x, *last = _looped_layer(cell, x, state, own, has_biases, directions)
        last_states.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*last_states, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda inner, hidden, _: [(inner + hidden).tanh()],
    aten.rnn_relu.input: lambda inner, hidden, _: [(inner + hidden).relu()],
}
for _op, _cell in _CELLS.items():
    expands(_op, functools.partial(_network, get_decompositions([_op])[_op], _cell))
