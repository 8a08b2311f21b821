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
    directions, last_states = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    if isinstance(x.size(int(batch_first)), int):
        # One layer at a time, since PyTorch's expansion leaves out the dropout between them.
        for layer in range(layers):
            x = torch.dropout(x, dropout, train) if layer else x
            first, end = layer * directions, (layer + 1) * directions
            state = initial[first:end] if torch.is_tensor(initial) else [s[first:end] for s in states]
            own = weights[first * each : end * each]
            x, *last = unrolled(x, state, own, has_biases, 1, 0.0, train, bidirectional, batch_first)
            last_states.append(last)
        return x, *map(torch.cat, zip(*last_states, strict=True))
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x, halves = torch.dropout(x, dropout, train) if layer else x, []
        for backwards in range(directions):
            i = layer * directions + backwards
            own = weights[i * each : (i + 1) * each]
            outputs, *last = _scan(
                cell, x.flip(0) if backwards else x, [s[i] for s in states], own, has_biases
            )
            halves.append(outputs.flip(0) if backwards else outputs)
            last_states.append(last)
        x = torch.cat(halves, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last_states, strict=True))


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda inner, hidden, _: [(inner + hidden).tanh()],
    aten.rnn_relu.input: lambda inner, hidden, _: [(inner + hidden).relu()],
}
for _op, _cell in _CELLS.items():
    expands(_op, functools.partial(_network, get_decompositions([_op])[_op], _cell))
