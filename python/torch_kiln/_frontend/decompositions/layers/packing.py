"""Packed sequences, whose sizes depend on their lengths.

Their tensors are traced as eager computes them. But an op that takes such a tensor goes back to the padded
one that it came from, so a model that only hands them on has no size that depends on data.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..indexing.selection import as_size
from ..registry import aten, require

_SOURCE = "kiln_packed_from"


class Sequences(NamedTuple):
    lengths: Tensor
    """In decreasing order, and from 1 to `steps`."""
    steps: Any

    def mask(self, rank: int = 2) -> Tensor:
        """Whether each step of each sequence exists."""
        return (torch.arange(self.steps)[:, None] < self.lengths)[(..., *[None] * (rank - 2))]


def _node_of(x: Tensor) -> torch.fx.Node | None:
    mode: Any = get_proxy_mode()
    return mode and get_proxy_slot(x, mode.tracer, None, lambda slot: slot.proxy.node)


def _selected(x: Tensor, mask: Tensor, source: Any) -> Tensor:
    result = x[mask]
    if node := _node_of(result):
        node.meta[_SOURCE] = source
    return result


def _source_of(x: Tensor) -> Any:
    """None once another op has taken `x`, since that may have changed it or made a view of it."""
    node = _node_of(x)
    is_untouched = node and all(user.target is aten.sym_size.int for user in node.users)
    return node.meta.get(_SOURCE) if node and is_untouched else None


def drop_unused_packing(traced: torch.fx.GraphModule) -> None:
    """A later trace would keep the checks of their sizes, and so the wait for those."""
    for node in traced.graph.find_nodes(op="call_function", target=aten.index.Tensor):
        if node.meta.pop(_SOURCE, None) and not node.users:
            traced.graph.erase_node(node)
            traced.recompile()


def sequences_of(batch_sizes: Tensor, count: Any = None) -> Sequences:
    """`count` is their number, if something else tells it."""
    if isinstance(known := _source_of(batch_sizes), Sequences):
        return known
    torch._check(batch_sizes.size(0) >= 1, lambda: "batch_sizes can not be empty")
    count = as_size(batch_sizes[0]) if count is None else count
    require(batch_sizes[0] == count, "the packed sequence and its state or indices differ in batch size")
    is_decreasing = batch_sizes <= batch_sizes[(torch.arange(batch_sizes.size(0)) - 1).clamp(min=0)]
    require(is_decreasing & (batch_sizes > 0), "batch_sizes must be positive and in decreasing order")
    return Sequences((batch_sizes[:, None] > torch.arange(count)).sum(0), batch_sizes.size(0))


def packed(x: Tensor, sequences: Sequences) -> Tensor:
    """`x` is [step, sequence, ...], and nothing may write to it afterwards."""
    return _selected(x, sequences.mask(), (x, sequences))


def padded(data: Tensor, sequences: Sequences) -> Tensor:
    """The inverse of `packed`. The padding may hold any of a sequence's values."""
    if (source := _source_of(data)) and source[1] is sequences:
        return source[0]
    mask = sequences.mask()
    rows = (mask.flatten().cumsum(0) - 1).view(mask.shape)
    return torch.where(sequences.mask(data.dim() + 1), data[rows], data.new_zeros(()))


def pack_padded(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = input.transpose(0, 1) if batch_first else input
    torch._check(lengths.dim() == 1 and lengths.dtype == torch.int64, lambda: "lengths must be 1-D and int64")
    torch._check(x.numel() > 0, lambda: "cannot pack an empty tensor")
    torch._check(lengths.size(0) == x.size(1), lambda: "there must be one length for each sequence")
    earlier = lengths[(torch.arange(lengths.size(0)) - 1).clamp(min=0)]
    require(lengths > 0, "the length of a packed sequence must be greater than 0")
    require(lengths <= x.size(0), "the length of a packed sequence exceeds that of the input")
    require(lengths <= earlier, "lengths must be sorted in decreasing order, unless enforce_sorted=False")
    sequences = Sequences(lengths.clamp(1, x.size(0)), x.size(0))
    counts = sequences.mask().sum(1)
    # A NaN in the padding would reach the weights' gradients.
    x = torch.where(sequences.mask(x.dim()), x, x.new_zeros(()))
    return packed(x, sequences), _selected(counts, counts > 0, sequences)


def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: Any
) -> tuple[Tensor, Tensor]:
    """A negative `total_length` stands for that of the longest sequence."""
    sequences = sequences_of(batch_sizes)
    x = padded(data, sequences)
    if statically_known_true(total_length < 0):
        total_length = batch_sizes.size(0)
        torch._check(total_length >= 1)
    else:
        require(sequences.lengths <= total_length, "total_length is less than that of the longest sequence")
    if not statically_known_true(total_length == sequences.steps):
        x = x.index_select(0, torch.arange(total_length).clamp(max=sequences.steps - 1))
    mask = Sequences(sequences.lengths, total_length).mask(x.dim())
    x = torch.where(mask, x, x.new_full((), padding_value)).contiguous()
    return x.transpose(0, 1) if batch_first else x, sequences.lengths.clone()
